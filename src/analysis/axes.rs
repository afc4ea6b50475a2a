//! What the parameters show: the fastest setting that fits, and the cost of one more request.

use serde::Serialize;

use super::cells::Cell;
use super::figures::{DEVICE_PEAK, PREFILL_SPEED, PROCESS_PEAK, WORK_PEAK};
use crate::archive::key::{self, CONCURRENCY, GENERATE, Parameters};
use crate::archive::sample::Status;
use crate::util::grouped;
use crate::util::law::Law;
use crate::util::units::{self, signed_size};

/// At the longest length where any of an arm's settings fits the budget.
#[derive(Serialize)]
pub struct FastestSetting<'a> {
    pub arm: &'a str,
    pub tokens: usize,
    pub parameters: &'a Parameters,
    /// Absent for an arm that does not time its prefill, which is judged by its whole run.
    pub prefill_tokens_per_second: Option<f64>,
    pub process_peak_bytes: u64,
    pub host_busy: bool,
}

/// The slope of the peak over `concurrency`.
#[derive(Serialize)]
pub struct RequestCost<'a> {
    pub arm: &'a str,
    pub tokens: usize,
    /// All but `concurrency`.
    pub parameters: Parameters,
    pub bytes_per_request: f64,
    pub device_bytes_per_request: Option<f64>,
}

fn measured<'a, 'c>(cells: &'c [Cell<'a>]) -> impl Iterator<Item = &'c Cell<'a>> {
    cells.iter().filter(|cell| cell.status == Status::Ok)
}

/// One for each arm that has settings to choose from, and each load that it ran under.
pub fn fastest<'a>(cells: &[Cell<'a>]) -> Vec<FastestSetting<'a>> {
    let is_setting = |name: &String| name != CONCURRENCY && name != GENERATE;
    let groups =
        grouped(measured(cells), |cell| (&cell.arm.name, cell.generate, cell.arm.concurrency()));
    let with_settings =
        groups.iter().filter(|group| group[0].arm.parameters.keys().any(is_setting));
    let choices = with_settings.filter_map(|group| {
        let tokens = group.iter().map(|cell| cell.key.tokens).max()?;
        let speed = |cell: &Cell| cell.figure(&PREFILL_SPEED).map(|speed| speed.median);
        let rank = |cell: &Cell| speed(cell).unwrap_or_else(|| -cell.working_seconds());
        let rivals = || group.iter().filter(|cell| cell.key.tokens == tokens);
        let best = rivals().max_by(|a, b| rank(a).total_cmp(&rank(b)))?;
        Some(FastestSetting {
            arm: &best.arm.name,
            tokens,
            parameters: &best.arm.parameters,
            prefill_tokens_per_second: speed(best),
            process_peak_bytes: best.figure(&PROCESS_PEAK)?.median as u64,
            host_busy: rivals().any(|cell| cell.host_busy),
        })
    });
    choices.collect()
}

pub fn request_costs<'a>(cells: &[Cell<'a>]) -> Vec<RequestCost<'a>> {
    let others = |cell: &Cell| {
        let mut parameters = cell.key.parameters.clone();
        parameters.remove(CONCURRENCY);
        parameters
    };
    let groups = grouped(measured(cells), |cell| (&cell.arm.name, cell.key.tokens, others(cell)));
    let costs = groups.iter().filter_map(|group| {
        let slope = |figure| {
            let points = group.iter().filter_map(|cell| {
                Some((cell.arm.concurrency() as f64, cell.figure(figure)?.median))
            });
            let points: Vec<_> = points.collect();
            (points.len() > 1).then(|| Law::line(&points).b.round())
        };
        Some(RequestCost {
            arm: &group[0].arm.name,
            tokens: group[0].key.tokens,
            parameters: others(group[0]),
            bytes_per_request: slope(&WORK_PEAK)?,
            device_bytes_per_request: slope(&DEVICE_PEAK),
        })
    });
    costs.collect()
}

impl FastestSetting<'_> {
    pub fn sentence(&self) -> String {
        let speed = match self.prefill_tokens_per_second {
            Some(speed) => format!("{} tokens/s", PREFILL_SPEED.unit.show(speed)),
            None => "by the time of its whole run".into(),
        };
        format!(
            "At {}, the fastest setting that fits the budget is {}: {speed}, at a peak of {}{}.",
            units::tokens(self.tokens),
            key::arm_label(self.arm, self.parameters),
            units::size(self.process_peak_bytes),
            if self.host_busy { " (the host was busy, so speeds are no claim)" } else { "" }
        )
    }
}

impl RequestCost<'_> {
    pub fn sentence(&self) -> String {
        let on_gpu = self
            .device_bytes_per_request
            .map(|bytes| format!(", and {} on the GPU", signed_size(bytes)));
        format!(
            "At {}, one more request in flight costs {} {}{}.",
            units::tokens(self.tokens),
            key::arm_label(self.arm, &self.parameters),
            signed_size(self.bytes_per_request),
            on_gpu.unwrap_or_default()
        )
    }
}
