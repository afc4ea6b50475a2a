//! A sweep's memory figures, as continuous-benchmarking services read them.

use serde_json::{Map, Value, json};

use crate::analysis::Summary;
use crate::analysis::cells::{Basis, Cell};
use crate::analysis::figures::{self, ABOVE, Figure, Placement};
use crate::analysis::stats::Spread;
use crate::archive::sample::Status;

#[derive(Clone, Copy, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Service {
    /// github-action-benchmark, with `tool: customSmallerIsBetter`
    GithubBenchmark,
    /// Bencher Metric Format, version 0, with `--adapter json`
    Bencher,
    /// Its version 1, on which new Bencher projects start
    BencherV1,
}

pub fn render(service: Service, summary: &Summary) -> Value {
    let cells = summary.cells.iter().filter(|cell| cell.status == Status::Ok);
    let name = |cell: &Cell| {
        if summary.synthetic_weights {
            format!("{} (synthetic weights)", cell.key)
        } else {
            cell.key.to_string()
        }
    };
    match service {
        Service::GithubBenchmark => {
            let mut entries = Vec::new();
            for cell in cells {
                entries.extend(exported(cell).map(|(label, spread)| {
                    json!({
                        "name": format!("{}: {label}", name(cell)),
                        "unit": "bytes",
                        "value": spread.median as u64,
                        "range": format!("± {}", (spread.max - spread.median).max(spread.median - spread.min)),
                        "extra": summary.setting,
                    })
                }));
            }
            entries.into()
        }
        Service::Bencher | Service::BencherV1 => {
            let measures = |cell| -> Map<String, Value> {
                let measure = |(label, spread): (&str, Spread)| {
                    let metric = json!({"value": spread.median, "lower_value": spread.min, "upper_value": spread.max});
                    (label.to_lowercase().replace(' ', "-"), metric)
                };
                exported(cell).map(measure).collect()
            };
            let benchmark = |cell| match service {
                Service::BencherV1 => json!([{"measures": measures(cell)}]),
                _ => measures(cell).into(),
            };
            Value::Object(cells.map(|cell| (name(cell), benchmark(cell))).collect())
        }
    }
}

/// Smaller is better in each.
fn exported<'a>(cell: &'a Cell) -> impl Iterator<Item = (&'static str, Spread)> + 'a {
    let label = |figure: &Figure| match cell.above_basis.filter(|_| figure.key == ABOVE.key) {
        Some(Basis::Weights) => "above weights",
        Some(Basis::MemoryAfterLoad) => "above load",
        None => figure.label,
    };
    let memory = figures::ALL
        .iter()
        .filter(|figure| figure.placement == Placement::Memory || figure.key == ABOVE.key);
    memory.filter_map(move |figure| Some((label(figure), cell.figure(figure)?)))
}
