//! What a reader should know before trusting the figures. None of it fails a sweep.

use itertools::Itertools;

use super::Summary;
use super::cells::Cell;
use super::figures::{self, DEVICE_PEAK, LOAD_PEAK, PROCESS_PEAK, WORK_PEAK};
use super::outputs::Likeness;
use super::setting::describe_host;
use super::stats::odd_one;
use crate::archive::builtin::EngineKind;
use crate::archive::log::{DeviceUse, Method};
use crate::archive::manifest::{Manifest, PromptSource};
use crate::archive::plan::ArmPlan;
use crate::archive::protocol::Line;
use crate::archive::sample::Sample;
use crate::engines;
use crate::util::grouped;
use crate::util::units::{MIB, count, listed, size, tokens};

/// A marker that starts so is for the report's reader.
pub const REMARK: &str = "remark: ";
/// An odd sample that is nearer to the median than this share of it is not worth a warning.
const TELLING_ODDITY: f64 = 0.05;

/// What was remarked of each arm as it was set up.
pub fn of_arms(manifest: &Manifest) -> Vec<String> {
    let labels = manifest.plan.arms.iter().map(|arm| arm.label());
    engines::warnings(&labels.zip(manifest.arms.clone()).collect::<Vec<_>>())
}

/// What is known before any sample runs.
pub fn of_plan(manifest: &Manifest) -> Vec<String> {
    let (mut warnings, arms) = (of_arms(manifest), &manifest.plan.arms);
    let on_cpu = arms.iter().filter_map(|arm| arm.builtin()).any(|it| it.engine == EngineKind::Cpu);
    if manifest.host.is_apple_silicon() && on_cpu {
        warnings.push(
            "The cpu engine DOES NOT MEASURE METAL. For Metal's memory, build with --features mlx."
                .into(),
        );
    }
    if manifest.is_synthetic() {
        warnings.push("The weights are synthetic: seeded noise in a real model's shape. The outputs mean nothing as text.".into());
    }
    if manifest.prompts.as_ref().is_some_and(|prompts| prompts.source == PromptSource::SeededIds) {
        warnings
            .push("The checkpoint has no tokenizer, so the prompts are seeded token ids.".into());
    }
    for (index, facts) in manifest.arms.iter().enumerate() {
        let twin =
            manifest.arms[..index].iter().position(|other| other.fingerprint == facts.fingerprint);
        warnings.extend(twin.map(|twin| {
            format!(
                "The arms {} and {} are the same in everything: program, arguments and environment.",
                arms[twin].label(),
                arms[index].label()
            )
        }));
    }
    if let Some(shard) = &manifest.shard {
        warnings.push(format!(
            "This is shard {} of {}: `ssd-bench merge` gives the whole sweep.",
            shard.index, shard.count
        ));
    }
    let hosts =
        manifest.merged.iter().map(|it| describe_host(&it.host)).sorted().dedup().collect_vec();
    if hosts.len() > 1 {
        warnings.push(format!(
            "The hosts differ, so growth laws and speeds mix machines: {}. Arms of one length ran on one host.",
            hosts.join("; ")
        ));
    }
    warnings
}

pub fn of(manifest: &Manifest, summary: &Summary) -> Vec<String> {
    let mut warnings = of_plan(manifest);
    for (index, arm) in manifest.plan.arms.iter().enumerate() {
        let own: Vec<_> = summary.all_cells().filter(|cell| cell.arm_index == index).collect();
        let remarks = own.iter().flat_map(|&cell| {
            about(cell, manifest.plan.arms.len()).into_iter().map(move |remark| (remark, cell))
        });
        let new = remarks.filter(|(remark, _)| !manifest.arms[index].remarks.contains(remark));
        for group in grouped(new, |(remark, _)| remark.clone()) {
            let (remark, cells) = (&group[0].0, group.iter().map(|it| it.1).collect_vec());
            warnings.push(format!("For {} {}, {remark}.", arm.label(), place(&cells, own.len())));
        }
    }
    for cell in summary.all_cells() {
        let tie = cell.output.as_ref().filter(|output| output.result == Likeness::Tie);
        let detail = tie.and_then(|output| output.detail.as_ref());
        warnings.extend(
            detail.map(|detail| format!("A tie within rounding, for {}: {detail}.", cell.key)),
        );
    }
    warnings
}

fn place(cells: &[&Cell], of: usize) -> String {
    match cells {
        [only] => match &only.key.prompt {
            Some(name) => format!("on the prompt \"{name}\""),
            None => format!("at {}", tokens(only.key.tokens)),
        },
        _ if cells.len() == of => "in every cell".into(),
        _ if cells.len() <= 5 => {
            format!("at {} tokens", listed(cells.iter().map(|cell| count(cell.key.tokens))))
        }
        _ => format!("in {} cells", cells.len()),
    }
}

fn about(cell: &Cell, arms: usize) -> Vec<String> {
    let server = cell.arm.server();
    let warmed =
        cell.runs().all(|run| run.serving.as_ref().is_some_and(|it| it.warmup_tokens.is_some()));
    let has_files = cell.runs().any(|run| run.method == Some(Method::SampledTreeAndFiles));
    let work = if server.is_some() { "request" } else { "prefill" };
    let hidden_peak = format!("the load's peak hides the {work}'s, which is no higher");
    let plain = [
        (
            cell.host_swapped,
            "the host was swapping or short of memory, so the figures may be too low",
        ),
        (
            cell.peak_is_sampled_sum,
            "several processes were alive together, so the peak is their sum, sampled every 10 ms",
        ),
        (has_files, "the peak includes files that live in memory, sampled every 10 ms"),
        (
            cell.good.iter().any(|it| used_a_cache(it, cell.arm)),
            "part of the prompt was served from the server's cache",
        ),
        (cell.work_is_hidden, &hidden_peak),
        (
            rise_at_exit(cell).is_some(),
            "the process peak came after the arm's last phase, so it is no part of the work's figures",
        ),
        (
            server.is_some_and(|it| it.warmup) && !warmed,
            "the server did not answer the warm-up, so its memory above load may include weights",
        ),
        (
            server.is_some_and(|it| it.warmup) && cell.samples > 0 && cell.counted_tokens.is_none(),
            "the server does not say how many tokens it read, so a prompt that was cut short would not show",
        ),
        (
            cell.overlapped == Some(false),
            "the requests were sent together, but their times show no sign that they were served together",
        ),
        (
            server.is_some_and(|it| it.requests.is_some())
                && cell.samples > 0
                && cell.retention.is_none(),
            "there were too few requests to tell a leak from a cache",
        ),
    ];
    let mut remarks: Vec<String> =
        plain.iter().filter(|(applies, _)| *applies).map(|(_, text)| (*text).into()).collect();

    if let Some(decoded) = cell.decoded().filter(|&decoded| decoded < cell.generate) {
        remarks.push(format!(
            "it decoded {} of the {} that it was asked for",
            count(decoded),
            tokens(cell.generate)
        ));
    }
    if let Some((difference, baseline)) = cell.different_work.as_ref().zip(cell.baseline.as_ref()) {
        remarks.push(format!(
            "its memory is not compared with that of {baseline}, since {difference}"
        ));
    }
    remarks.extend(odd_sample(cell));
    remarks.extend(unread_gpu(cell));
    let markers = cell.first().into_iter().flat_map(|it| &it.markers);
    remarks.extend(markers.filter_map(|marker| match marker {
        Line::Marker { text } => Some(text.strip_prefix(REMARK)?.to_owned()),
        _ => None,
    }));
    if let Some(mapped) =
        cell.runs().filter_map(|run| run.uncounted_mapped_bytes).max().filter(|&it| it > 256 * MIB)
    {
        remarks.push(format!(
            "the footprint leaves out {} of mapped files, such as weights",
            size(mapped)
        ));
    }
    let not_compared =
        cell.output.as_ref().filter(|it| it.result == Likeness::NotCompared && arms > 1);
    remarks.extend(
        not_compared
            .and_then(|it| Some(format!("the output was not compared: {}", it.detail.as_ref()?))),
    );
    remarks
}

fn unread_gpu(cell: &Cell) -> Option<String> {
    let rise = cell.runs().find_map(|run| match run.device {
        Some(DeviceUse::Unreadable { rise_bytes }) => Some(rise_bytes),
        _ => None,
    })?;
    if cell.figure(&DEVICE_PEAK).is_some() {
        return Some("the GPU cannot be read by process, so its peak is the engine's own count, without the device's context".into());
    }
    let whole = rise.map(|bytes| format!(" (the use of all GPUs rose by {})", size(bytes)));
    Some(format!(
        "a GPU was in use but cannot be read by process, so its memory is NOT COUNTED{}",
        whole.unwrap_or_default()
    ))
}

/// A template's opening, which the warm-up left in the cache, does not count.
fn used_a_cache(sample: &Sample, arm: &ArmPlan) -> bool {
    let serving = sample.run.as_ref().and_then(|run| run.serving.as_ref());
    let cached =
        serving.and_then(|it| it.most_cached_tokens).or(sample.measured.cached_tokens).unwrap_or(0);
    let cached = cached.saturating_sub(arm.server().map_or(0, |server| server.cached));
    let opening = serving.and_then(|it| it.warmup_tokens).map_or(0, |tokens| tokens + 8);
    cached > opening || 4 * cached > sample.measured.counted_tokens.unwrap_or(usize::MAX)
}

/// The sample that lies far from the others, in the first of the gated figures that has one.
pub fn odd_sample(cell: &Cell) -> Option<String> {
    let gated = figures::ALL.iter().filter_map(|figure| Some((figure, figure.gated?)));
    [(&PROCESS_PEAK, PROCESS_PEAK.label)].into_iter().chain(gated).find_map(|(figure, name)| {
        let (odd, usual) = (odd_one(&cell.values(figure)).1?, cell.figure(figure)?);
        let is_telling = (odd - usual.median).abs() > TELLING_ODDITY * usual.median;
        is_telling.then(|| {
            format!(
                "one sample is odd: {name} was {}, where the median is {}",
                size(odd as u64),
                usual.show()
            )
        })
    })
}

/// How far the process rose after the work had ended, if it did.
pub fn rise_at_exit(cell: &Cell) -> Option<f64> {
    let before =
        [&WORK_PEAK, &LOAD_PEAK].map(|figure| cell.figure(figure).map_or(0.0, |it| it.median));
    let whole = cell.figure(&PROCESS_PEAK)?;
    Some(whole.median - before[0].max(before[1])).filter(|rise| *rise > whole.noise())
}
