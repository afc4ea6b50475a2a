//! Telling a sample's work from its load and its exit, as far as the arm reports them.

use crate::archive::plan::ArmPlan;
use crate::archive::sample::Sample;
use crate::util::law::LEAST_NOISE;
use crate::util::units::MIB;

/// The driver may read a phase's line this long after it was printed.
const LINE_DELAY_MS: u64 = 20;

/// The process's peak from the end of its load to the end of its last phase.
#[derive(Clone, Copy)]
pub struct WorkPeak {
    pub bytes: u64,
    /// The load peaked higher and the kernel's mark was not reset in time, so this is only a bound.
    pub is_hidden: bool,
}

impl WorkPeak {
    pub fn of(sample: &Sample, arm: &ArmPlan) -> Option<Self> {
        let whole = sample.measured.process_peak_bytes?;
        if arm.loads_only_weights() {
            return Some(Self { bytes: whole, is_hidden: false });
        }
        let since_reset = sample.run.as_ref().and_then(|run| run.work_peak_bytes);
        let before_exit = before_exit(sample);
        let load = sample
            .measured
            .phase("load")
            .and_then(|it| it.process_peak_bytes.zip(it.process_bytes));
        let hiding_peak = load
            .filter(|(peak, left)| peak.saturating_sub(*left) > LEAST_NOISE as u64)
            .map(|it| it.0);
        let last_mark = before_exit.or(since_reset).unwrap_or(whole);
        let is_hidden = hiding_peak.is_some_and(|peak| last_mark.abs_diff(peak) < MIB);
        let most = since_reset.filter(|_| !is_hidden).unwrap_or(whole);
        Some(Self { bytes: last_mark.min(most), is_hidden })
    }
}

/// The peak when the last phase ended. `None` if the arm does not tell when its work ends.
fn before_exit(sample: &Sample) -> Option<u64> {
    let (measured, run) = (&sample.measured, sample.run.as_ref()?);
    let last = measured.phases.last().filter(|phase| phase.name != "load")?;
    let decodes_later = last.name == "prefill" && measured.decoded() > Some(1);
    // A server's work ends when the driver says so, whatever it prints.
    let mark = last.process_peak_bytes.filter(|_| !decodes_later && run.serving.is_none())?;
    let end_of = |name: &str| run.phase_ends.iter().rfind(|(it, _)| it == name).map(|(_, ms)| *ms);
    let (start, end) = (end_of("load").unwrap_or(0), end_of(&last.name)?);
    let highest = |from: u64, to: u64| {
        let within = run.timeline.iter().filter(|(ms, _)| (from..to).contains(ms));
        within.map(|(_, bytes)| *bytes).max().unwrap_or(0)
    };
    // The mark is one process's own. Where the driver saw more, its children or files held the rest.
    let covers_the_tree = !run.summed
        && highest(start, end.saturating_sub(LINE_DELAY_MS)) <= mark + LEAST_NOISE as u64;
    if covers_the_tree {
        return Some(mark);
    }
    let seen = highest(start, end + 1).max(mark);
    (highest(end + 1, u64::MAX) > seen).then_some(seen)
}
