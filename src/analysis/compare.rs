//! Two archives against each other, and the gate for CI.

use serde::Serialize;

use super::cells::Cell;
use super::figures::{self, ABOVE, Figure, PROCESS_PEAK};
use super::growth::Growth;
use super::outputs::{Likeness, compare_archived};
use super::retention::RetentionClass;
use super::setting::describe_host;
use super::stats::Spread;
use super::{Summary, Verdict, work};
use crate::archive::Archive;
use crate::archive::manifest::Manifest;
use crate::archive::plan::{ArmPlan, Class};
use crate::archive::sample::Status;
use crate::files;
use crate::units::{counted, signed_size};

pub struct Side<'a> {
    pub archive: &'a Archive,
    pub summary: Summary<'a>,
}

#[derive(Serialize)]
pub struct Comparison<'a> {
    /// Without a threshold there is no gate, and so it passes.
    pub verdict: Verdict,
    pub regressions: Vec<String>,
    pub warnings: Vec<String>,
    /// Of each arm that has one on either side.
    pub commits: Vec<Commits<'a>>,
    #[serde(skip)]
    pub pairs: Vec<Pair<'a>>,
    #[serde(skip)]
    pub classes: Vec<Classes>,
    /// Whether a figure is so near its limit that measuring again could change the verdict.
    #[serde(skip)]
    pub is_close: bool,
}

#[derive(Serialize)]
pub struct Commits<'a> {
    pub arm: String,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

/// An old cell, and the new one in its place.
pub struct Pair<'a> {
    pub old: &'a Cell<'a>,
    pub new: Option<&'a Cell<'a>>,
    /// Of what the gate holds, unless the two did different work.
    pub memory: Option<(Spread, Spread)>,
    pub different_work: Option<String>,
    pub output: Option<Likeness>,
}

/// One arm's growth in one figure, over the lengths that both archives measured.
pub struct Classes {
    pub arm: String,
    pub figure: &'static str,
    pub old: Class,
    pub new: Class,
}

impl<'a> Side<'a> {
    pub fn of(archive: &'a Archive) -> Self {
        Self { archive, summary: Summary::of(archive) }
    }

    fn manifest(&self) -> &'a Manifest {
        &self.archive.manifest
    }

    /// The index of the arm that stands in the place of `arm`.
    pub fn arm_like(&self, arm: &ArmPlan) -> Option<usize> {
        self.manifest()
            .plan
            .arms
            .iter()
            .position(|it| it.name == arm.name && it.parameters == arm.parameters)
    }

    fn cell_like(&self, cell: &Cell) -> Option<&Cell<'a>> {
        let arm_index = self.arm_like(cell.arm)?;
        let (prompt, tokens) = (&cell.key.prompt, cell.key.tokens);
        let same_case =
            |it: &Cell| it.key.prompt == *prompt && (prompt.is_some() || it.key.tokens == tokens);
        self.summary.all_cells().find(|it| it.arm_index == arm_index && same_case(it))
    }
}

impl<'a> Comparison<'a> {
    /// `fail_above` is a share: 0.05 for 5%.
    pub fn of(old: &'a Side<'a>, new: &'a Side<'a>, fail_above: Option<f64>) -> Self {
        let mut comparison = Self {
            verdict: Verdict::Pass,
            regressions: Vec::new(),
            warnings: differences(old, new),
            commits: Vec::new(),
            pairs: Vec::new(),
            classes: Vec::new(),
            is_close: false,
        };
        for cell in old.summary.all_cells() {
            comparison.add_pair(old, new, cell, fail_above.unwrap_or(0.0));
        }
        for (old_index, arm) in old.manifest().plan.arms.iter().enumerate() {
            let Some(new_index) = new.arm_like(arm) else { continue };
            for figure in figures::ALL.iter().filter(|it| it.gated || it.key == PROCESS_PEAK.key) {
                comparison.add_classes([(old, old_index), (new, new_index)], figure);
            }
            let (old, new) =
                (old.manifest().arms[old_index].commit(), new.manifest().arms[new_index].commit());
            comparison.commits.extend(old.or(new).map(|_| Commits { arm: arm.label(), old, new }));
        }
        if comparison.pairs.iter().all(|pair| pair.memory.is_none()) {
            comparison.regressions.push("No cell could be compared, so nothing is shown.".into());
        }
        if new.summary.verdict == Verdict::Fail {
            let list = match old.summary.verdict {
                Verdict::Pass => &mut comparison.regressions,
                Verdict::Fail => &mut comparison.warnings,
            };
            list.push("The new sweep's own verdict is fail.".into());
        }
        comparison.verdict = Verdict::of(fail_above.is_none() || comparison.regressions.is_empty());
        comparison
    }

    fn add_pair(&mut self, old: &Side, new: &'a Side<'a>, before: &'a Cell<'a>, allowed: f64) {
        let after = new.cell_like(before);
        let mut pair =
            Pair { old: before, new: after, memory: None, different_work: None, output: None };
        let mut problems = Vec::new();
        if before.status == Status::Ok && after.is_none_or(|after| after.status != Status::Ok) {
            let status = after.map_or("not in the plan", |after| after.status.words());
            problems.push(format!("it ran before, and is now {status}"));
        }
        if let Some((after, (first, second))) =
            after.and_then(|it| Some((it, before.first().zip(it.first())?)))
        {
            if before.arm.compare_output && after.arm.compare_output && first.output_kind.is_some()
            {
                let agreement = compare_archived((old.archive, first), (new.archive, second));
                if agreement.result == Likeness::Differs {
                    problems.push(format!(
                        "the output changed: {}",
                        agreement.detail.unwrap_or_default()
                    ));
                }
                pair.output = Some(agreement.result);
            }
            let other_load = (!work::same_as_planned(after, before))
                .then(|| "its plan asks for other work".into());
            pair.different_work = other_load.or_else(|| work::difference(after, before));
            match &pair.different_work {
                Some(difference) => {
                    problems.push(format!("its memory cannot be compared, since {difference}"))
                }
                None => {
                    pair.memory = host_memory(before, after);
                    problems.extend(self.rises(&pair, after, allowed));
                }
            }
        }
        self.regressions
            .extend(problems.iter().map(|problem| format!("{}: {problem}.", before.key)));
        self.pairs.push(pair);
    }

    fn rises(&mut self, pair: &Pair, after: &Cell, allowed: f64) -> Vec<String> {
        let (before, mut problems) = (pair.old, Vec::new());
        if before.key.prompt.is_some() {
            return problems;
        }
        let mut held = vec![("memory", pair.memory)];
        for figure in figures::ALL.iter().filter(|figure| figure.gated) {
            held.push((figure.label, before.figure(figure).zip(after.figure(figure))));
            if before.figure(figure).is_some() && after.figure(figure).is_none() {
                problems.push(format!("its {} is no longer measured", figure.label));
            }
        }
        for (label, (from, to)) in held.into_iter().filter_map(|(label, pair)| Some((label, pair?)))
        {
            let rise = to.median - from.median;
            let limit = (allowed * from.median.max(1.0)).max(from.noise()).max(to.noise());
            let scatter = (from.max - from.min).max(to.max - to.min).max(from.noise() / 2.0);
            self.is_close |= (rise - limit).abs() <= scatter && rise > scatter / 2.0;
            if rise > limit {
                let percent = 100.0 * rise / from.median.max(1.0);
                problems.push(format!(
                    "{label} rose by {percent:.1}%, from {} to {}",
                    from.show(),
                    to.show()
                ));
            }
        }
        let growing =
            |cell: &Cell| cell.retention.clone().filter(|it| it.class == RetentionClass::Growing);
        if let (None, Some(kept)) = (growing(before), growing(after)) {
            problems.push(format!(
                "it has begun to grow, by {} a request",
                signed_size(kept.bytes_per_request)
            ));
        }
        problems
    }

    /// `arms` are the old and the new side, each with the arm's index there.
    fn add_classes(&mut self, arms: [(&Side, usize); 2], figure: &Figure) {
        let own = self
            .pairs
            .iter()
            .filter(|pair| pair.old.arm_index == arms[0].1 && pair.old.key.prompt.is_none());
        let comparable =
            own.filter(|pair| pair.memory.is_some()).filter_map(|pair| Some((pair.old, pair.new?)));
        let (before, after): (Vec<_>, Vec<_>) = comparable.unzip();
        let shifts: Vec<_> = before
            .iter()
            .zip(&after)
            .filter_map(|(a, b)| a.figure(figure).zip(b.figure(figure)))
            .collect();
        if shifts.is_empty() && figure.gated {
            return;
        }
        let class = |(side, index): (&Side, usize), cells| {
            Growth::of(side.manifest(), index, figure, cells).class
        };
        let (old, new) = (class(arms[0], &before), class(arms[1], &after));
        let arm = arms[0].0.manifest().plan.arms[arms[0].1].label();
        // An arm on the edge between two classes may cross it by noise alone.
        let moved = shifts
            .iter()
            .any(|(from, to)| (to.median - from.median).abs() > from.noise().max(to.noise()));
        if new > old && new != Class::TooFewPoints && moved {
            let (from, to) = (old.words(), new.words());
            self.regressions.push(format!(
                "The growth of {arm} went from {from} to {to}, in its {}.",
                figure.label
            ));
        }
        self.classes.push(Classes { arm, figure: figure.label, old, new });
    }
}

/// Memory above the weights, or the whole peak where that is not known alike on both sides.
fn host_memory(before: &Cell, after: &Cell) -> Option<(Spread, Spread)> {
    let warmup = |cell: &Cell| cell.arm.server().map(|server| server.warmup);
    let alike = before.above_basis == after.above_basis && warmup(before) == warmup(after);
    let both = |figure| before.figure(figure).zip(after.figure(figure));
    both(&ABOVE).filter(|_| alike).or(both(&PROCESS_PEAK))
}

fn differences(old: &Side, new: &Side) -> Vec<String> {
    let mut found = Vec::new();
    let mut check = |what: &str, describe: &dyn Fn(&Side) -> Option<String>| {
        let [before, after] = [old, new].map(|side| describe(side).unwrap_or("unknown".into()));
        if before != after {
            found.push(format!("The {what} differs: it was {before}, and is {after}."));
        }
    };
    check("host", &|side| Some(describe_host(&side.manifest().host)));
    check("model", &|side| {
        let files = &side.manifest().model.as_ref()?.files;
        Some(format!("files with hash {}", &files::sha256(format!("{files:?}"))[..12]))
    });
    check("number of decoded tokens", &|side| Some(side.manifest().plan.generate.to_string()));
    for arm in old.manifest().plan.arms.iter().filter(|arm| new.arm_like(arm).is_some()) {
        check(&format!("engine of {}", arm.label()), &|side| {
            let engine = super::setting::engine_of(
                side.manifest(),
                &side.summary.cells,
                side.arm_like(arm)?,
            )?;
            Some(format!("{} {} ({})", engine.name, engine.version, engine.device))
        });
    }
    let prompt = |side: &Side, cell: &Cell| {
        let planned = side.manifest().prompts.as_ref()?.sha256.get(cell.case)?.clone();
        planned.or_else(|| cell.runs().find_map(|run| run.prompt_sha256.clone()))
    };
    let mut prompts = old
        .summary
        .cells
        .iter()
        .filter_map(|cell| prompt(old, cell).zip(prompt(new, new.cell_like(cell)?)));
    if prompts.any(|(before, after)| before != after) {
        found.push("The prompts differ, so the outputs will too.".into());
    }
    let added = new.summary.all_cells().filter(|cell| old.cell_like(cell).is_none()).count();
    if added > 0 {
        found.push(format!(
            "Not compared: {} that only the new archive has.",
            counted(added, "cell")
        ));
    }
    if old.summary.synthetic_weights || new.summary.synthetic_weights {
        found.push("The weights are synthetic.".into());
    }
    found
}
