//! Server arms.

use serde_json::Value;

use crate::support::*;

pub fn server(name: &str, steps: &[&str]) -> String {
    arm("server", name, &[&["pid=pids"], steps, &["serve={port}"]].concat())
}

pub fn sweep(arms: &str, code: i32) -> (Desk, Value) {
    let desk = Desk::with_plan(&format!("tokens = [64]\nreps = 1\n{arms}"));
    // A request that obeyed these would fail.
    let proxies = ["http_proxy", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name, closed_endpoint()));
    Ran::of(desk.command("sweep plan.toml --out out").envs(proxies).env_remove("NO_PROXY"))
        .exits(code);
    desk.assert_nothing_lives();
    let summary = desk.json("out/summary.json");
    (desk, summary)
}

#[test]
fn a_request_is_measured_above_the_ready_server() {
    let chat = server("chat", &[]) + "api = 'chat'\nready = '/custom'\nbody = { seed = 5 }\n";
    let (desk, summary) = sweep(&(server("plain", &["touch=20"]) + &chat), 0);
    let plain = &summary["cells"][0];
    assert_eq!(plain["above_basis"], "memory_after_load");
    assert_within(above_mib(plain), 30.0..36.0);
    assert!(number(&plain["counted_tokens"]) > 64.0);
    assert_eq!(summary["cells"][1]["output"]["result"], "not_compared");
    assert_has(
        desk.samples()[1]["text"].as_str().unwrap(),
        &["/v1/chat/completions", "\"seed\":5", "\"temperature\":0", "\"model\":\"listed-name\""],
    );
    desk.run("audit out").exits(0);
}

#[test]
fn neither_a_loads_peak_nor_a_late_load_is_taken_for_the_request() {
    let arms = server("peaks", &["touch=100", "free"]) + &server("late", &["behave=loads-late"]);
    let (desk, summary) = sweep(&arms, 0);
    for (name, peak) in [("peaks", 100.0), ("late", 132.0)] {
        assert_within(above_mib(cell(&summary, name, 64)), 30.0..36.0);
        assert_within(peak_mib(cell(&summary, name, 64)), peak..peak + 10.0);
    }
    desk.run("audit out").exits(0);
    let (_, cold) = sweep(&(server("late", &["behave=loads-late"]) + "warmup = false"), 0);
    assert_within(above_mib(&cold["cells"][0]), 130.0..136.0);
}

#[test]
fn work_that_was_not_done_is_no_measurement() {
    let arms = [("plain", "plain"), ("aborts", "aborts"), ("cuts", "cut")]
        .map(|(name, behaviour)| server(name, &[&format!("behave={behaviour}")]));
    let (desk, summary) = sweep(&arms.concat(), 1);
    assert_eq!(statuses(&summary), ["ok", "failed", "failed"]);
    assert_has(&summary["failures"], &["finish_reason \\\"abort", "it counted 10 of 64"]);
    assert!(list(&summary["cells"]).iter().all(|cell| cell["reduction"].is_null()));
    assert!(!desk.read("out/report.md").contains("% less"));
}

#[test]
fn a_decode_that_stopped_early_is_recorded_and_not_compared() {
    let (_, summary) = sweep(&(server("a", &[]) + &server("b", &["behave=stops-early"])), 1);
    let early = cell(&summary, "b", 64);
    assert!(early["decoded_tokens"]["median"] == 3 && early["reduction"].is_null());
    assert_has(&summary["warnings"], &["decoded 3 of the 8 tokens"]);
}

#[test]
fn a_cache_hit_is_flagged() {
    assert_has(&sweep(&server("a", &["behave=cached"]), 0).1["warnings"], &["server's cache"]);
}

#[test]
fn the_plans_key_and_name_are_sent_and_the_key_is_not_archived() {
    let locked = server("a", &["behave=locked"]);
    assert_has(&sweep(&locked, 1).1["failures"], &["HTTP 401: wrong API key"]);
    let (desk, _) = sweep(&(locked + "api_key = 'open-sesame'\nserved_model = 'own-name'"), 0);
    assert_has(desk.samples()[0]["text"].as_str().unwrap(), &["own-name"]);
    assert!(!desk.read("out/manifest.json").contains("sesame"));
}

#[test]
fn log_probabilities_tell_a_tie_from_a_bug() {
    let judged = |gap: f64, second_ranking: &str, code| {
        let plan = server("a", &[&format!("behave=ranks:{gap}:yes:maybe:no")])
            + &server("b", &[&format!("behave=ranks:{gap}:{second_ranking}")]);
        sweep(&plan, code).1["cells"][1]["output"]["result"].clone()
    };
    assert_eq!(judged(0.01, "maybe:yes:no", 0), "tie");
    assert_eq!(judged(2.0, "maybe:yes:no", 1), "differs");
    assert_eq!(judged(0.01, "no:maybe:yes", 0), "tie");
    assert_eq!(judged(0.1, "no:maybe:yes", 1), "differs");
    assert_eq!(judged(0.01, "never:yes:no", 1), "differs");
}

#[test]
#[cfg(target_os = "linux")]
fn a_child_that_lives_between_two_readings_is_not_missed() {
    let (_, summary) = sweep(&server("a", &["behave=light", "behave=brief-child"]), 0);
    assert_within(peak_mib(&summary["cells"][0]), 64.0..76.0);
}

#[test]
fn a_server_that_never_gets_ready_times_out() {
    let (_, summary) = sweep(&(server("a", &["behave=never-ready"]) + "ready_timeout = '1s'"), 1);
    assert_eq!(statuses(&summary), ["timed_out"]);
    assert_has(&summary["failures"], &["before it was ready"]);
}

#[test]
fn a_server_that_dies_is_recorded_with_its_signal() {
    let (_, summary) =
        sweep(&(server("a", &["warn=last words", "behave=die"]) + &server("b", &["exit=0"])), 1);
    assert_eq!(statuses(&summary), ["failed", "failed"]);
    assert_has(&summary["failures"], &["SIGABRT", "last words", "status 0 before it was ready"]);
}

#[test]
fn a_refusal_is_rejected_with_its_message() {
    let (_, summary) = sweep(&server("a", &["behave=refuse"]), 1);
    assert_eq!(statuses(&summary), ["rejected"]);
    assert_eq!(summary["cells"][0]["reason"], "HTTP 400: the prompt is too long");
}

#[test]
fn a_server_that_ignores_sigterm_is_killed() {
    let (_, summary) = sweep(&server("a", &["ignore-sigterm"]), 0);
    assert_eq!(statuses(&summary), ["ok"]);
}
