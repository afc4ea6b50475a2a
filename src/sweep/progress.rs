//! What a sweep shows while it runs.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::archive::Archive;
use crate::archive::sample::{Sample, Status};
use crate::util::console::note;
use crate::util::units;

/// By default it shows nothing, for a sweep that is a step of something else.
#[derive(Default)]
pub struct Progress(Option<ProgressBar>);

impl Progress {
    pub fn shown(archive: &Archive) -> Result<Self> {
        let bar = ProgressBar::new(archive.manifest.slots().count() as u64)
            .with_style(ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")?)
            .with_position(archive.samples.len() as u64)
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(500));
        Ok(Self(Some(bar)))
    }

    pub(super) fn starting(&self, what: &str) {
        self.0.iter().for_each(|bar| bar.set_message(what.to_owned()));
    }

    /// Where there is no terminal to draw a bar on, each sample gets a line.
    pub(super) fn finished(&self, sample: &Sample) {
        let Some(bar) = &self.0 else { return };
        bar.inc(1);
        if bar.is_hidden() {
            let peak = sample.measured.process_peak_bytes.filter(|_| sample.status == Status::Ok);
            let outcome = peak.map_or(sample.status.words().into(), units::size);
            note(&format!(
                "[{}/{}] {}: {outcome}",
                bar.position(),
                bar.length().unwrap_or(0),
                sample.slot
            ));
        }
    }
}
