//! What a plan asserts of an arm.

use crate::support::*;

fn run(step: &str, assertion: &str, flags: &str) -> Ran {
    let desk = Desk::with_plan(&(arm("command", "a", &[step]) + assertion));
    desk.run(&format!("sweep plan.toml --reps 1 {flags}"))
}

#[test]
fn a_ceiling_holds_at_every_length() {
    run("touch={tokens}", "max_peak = '40MiB'", "--tokens 10,20").exits(0);
    run("touch={tokens}", "max_peak = '40MiB'", "--tokens 10,50")
        .exits(1)
        .says(&["a at 50 tokens peaks at"]);
}

#[test]
fn a_growth_class_must_be_shown_to_hold() {
    let linear = "max_growth = 'Linear'";
    run("touch={tokens}", linear, "--tokens 10,20,30").exits(0);
    run("square={tokens}", linear, "--tokens 4,8,10,12")
        .exits(1)
        .says(&["is quadratic, which is worse"]);
    run("touch={tokens}", linear, "--tokens 10,20")
        .exits(1)
        .says(&["do not settle its class: add 30 and 40"]);
}

#[test]
fn a_cell_that_the_budget_kept_out_fails_only_under_an_assertion() {
    let flags = "--tokens 10,100 --budget 64MiB";
    run("touch={tokens}", "", flags).exits(0);
    run("touch={tokens}", "max_peak = '1GiB'", flags)
        .exits(1)
        .says(&["under an assertion, but was not measured"]);
}

#[test]
fn a_ceiling_holds_for_every_sample() {
    let desk =
        Desk::with_plan(&(arm("command", "a", &["each={rep}:50,50,250"]) + "max_peak = '100MiB'"));
    desk.run("sweep plan.toml --tokens 1")
        .exits(1)
        .says(&["over its `max_peak` of 100.0 MiB, in 1 of 3 samples"]);
}
