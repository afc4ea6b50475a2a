//! What differs between two sweeps, beside their figures.

use super::cells::Cell;
use super::compare::Side;
use super::setting::describe_host;
use crate::util::files;
use crate::util::units::listed;

pub fn differences(old: &Side, new: &Side) -> Vec<String> {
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
        check(&format!("library of {}", arm.label()), &|side| {
            Some(
                side.manifest().arms[side.arm_like(arm)?]
                    .library
                    .as_ref()?
                    .sha256
                    .chars()
                    .take(12)
                    .collect(),
            )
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
    let added = listed(
        new.summary
            .all_cells()
            .filter(|cell| old.cell_like(cell).is_none())
            .map(|cell| cell.key.to_string()),
    );
    if !added.is_empty() {
        found.push(format!("Not compared, since only the new archive has them: {added}."));
    }
    if [old, new].iter().all(|side| side.manifest().plan.reps == 1) {
        found.push("With one sample a cell, nothing is known of the scatter.".into());
    }
    if old.summary.synthetic_weights || new.summary.synthetic_weights {
        found.push("The weights are synthetic.".into());
    }
    found
}
