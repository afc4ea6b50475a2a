//! `compare` as a gate.

use crate::support::*;

/// Compares a sweep of the fixture with `steps` against one of `touch={tokens} say=x`.
fn gate(steps: &[&str], flags: &str) -> (Desk, Ran) {
    let desk = Desk::new();
    for (out, steps, flags) in
        [("old", &["touch={tokens}", "say=x"][..], ""), ("new", steps, flags)]
    {
        desk.write("plan.toml", arm("command", "a", steps));
        desk.run(&format!("sweep plan.toml --tokens 4,8,12 --reps 1 --out {out} {flags}")).exits(0);
    }
    let ran = desk.run("compare old new --fail-above 5%");
    (desk, ran)
}

#[test]
fn the_same_memory_passes_and_is_plotted() {
    let (desk, ran) = gate(&["touch={tokens}", "say=x"], "");
    ran.exits(0).says(&["pass"]);
    assert_has(&desk.read("sweeps/comparison/peak.svg"), &["old: a", "new: a"]);
    desk.edit_json("new/manifest.json", |it| it["host"]["chip"] = "another chip".into());
    desk.run("compare old new").exits(0).says(&["The host differs"]);
}

#[test]
fn more_memory_fails_only_past_the_threshold() {
    let (desk, ran) = gate(&["touch={tokens}", "touch=6", "say=x"], "");
    ran.exits(1).says(&["memory rose by"]);
    desk.run("compare old new --fail-above 300%").exits(0);
    desk.run("compare old new").exits(0);
    desk.run("compare new old --fail-above 5%").exits(0);
}

#[test]
fn a_worse_class_a_lost_cell_or_a_changed_output_fails() {
    gate(&["square={tokens}", "say=x"], "").1.exits(1).says(&["from linear to quadratic"]);
    gate(&["touch={tokens}", "say=x"], "--budget 12MiB")
        .1
        .exits(1)
        .says(&["it ran before, and is now"]);
    gate(&["touch={tokens}", "say=y"], "").1.exits(1).says(&["the output changed"]);
}
