//! What a sweep shows while it runs.

use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::archive::Archive;
use crate::archive::sample::Status;
use crate::util::console::note;
use crate::util::units;

/// Less time than this is not worth showing.
const LONG: Duration = Duration::from_secs(20);

/// By default it shows nothing, for a sweep that is a step of something else.
#[derive(Default)]
pub struct Progress(Option<ProgressBar>);

impl Progress {
    pub fn shown(archive: &Archive) -> Result<Self> {
        let bar = ProgressBar::new(archive.manifest.slots().count() as u64)
            .with_style(ProgressStyle::with_template(
                "{bar:24} {pos}/{len} {elapsed}{prefix} {wide_msg}",
            )?)
            .with_position(archive.samples.len() as u64)
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(500));
        Ok(Self(Some(bar)))
    }

    /// For a later part of the same work.
    pub(super) fn then(&self, what: &str, archive: &Archive) -> Result<Self> {
        let Some(bar) = &self.0 else { return Ok(Self::default()) };
        bar.finish_and_clear();
        note(what);
        Self::shown(archive)
    }

    pub(super) fn starting(&self, what: &str) {
        self.0.iter().for_each(|bar| bar.set_message(what.to_owned()));
    }

    /// Where there is no terminal to draw a bar on, each sample gets a line.
    pub(super) fn finished(&self, archive: &Archive) {
        let (Some(bar), Some(sample)) = (&self.0, archive.samples.last()) else { return };
        let remaining = remaining(archive);
        let left = if remaining < LONG {
            String::new()
        } else {
            format!(", about {} left", HumanDuration(remaining))
        };
        bar.inc(1);
        bar.set_prefix(left.clone());
        if bar.is_hidden() {
            let peak = sample.measured.process_peak_bytes.filter(|_| sample.status == Status::Ok);
            let outcome = peak.map_or(sample.status.words().into(), units::size);
            note(&format!(
                "[{}/{}] {}: {outcome}{left}",
                bar.position(),
                bar.length().unwrap_or(0),
                sample.slot
            ));
        }
    }
}

/// Each slot that is left is taken to be like its arm's last sample, with a prefill in proportion to its length.
fn remaining(Archive { manifest, samples, .. }: &Archive) -> Duration {
    let last_of =
        |name: &str| samples.iter().rfind(|it| it.slot.cell.arm == name).or(samples.last());
    let lasts: Vec<_> = manifest.plan.arms.iter().map(|arm| last_of(&arm.name)).collect();
    let seconds = manifest.slots().skip(samples.len()).filter_map(|planned| {
        let last = lasts[planned.arm]?;
        let whole = last.run.as_ref()?.wall_seconds;
        let prefill = last.measured.prefill_seconds.unwrap_or(whole / 2.0).min(whole);
        Some(
            whole
                + prefill * (planned.slot.cell.tokens as f64 / last.slot.cell.tokens as f64 - 1.0),
        )
    });
    Duration::try_from_secs_f64(seconds.sum()).unwrap_or_default()
}
