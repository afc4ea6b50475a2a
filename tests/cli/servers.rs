//! Server arms.

use serde_json::Value;

use crate::support::*;

fn server(name: &str, steps: &[&str]) -> String {
    arm("server", name, &[&["pid=pids"], steps, &["serve={port}"]].concat())
}

fn sweep(arms: &str, code: i32) -> (Desk, Value) {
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
    assert!((30.0..40.0).contains(&(number(&plain["above_bytes"]["median"]) / MIB)));
    assert!(number(&plain["counted_tokens"]) > 64.0);
    assert_eq!(summary["cells"][1]["output"]["result"], "not_compared");
    assert_has(
        desk.samples()[1]["text"].as_str().unwrap(),
        &["/v1/chat/completions", "\"seed\":5", "\"temperature\":0"],
    );
    desk.run("audit out").exits(0);
}

#[test]
fn a_hidden_peak_a_cut_prompt_and_a_cache_hit_are_flagged() {
    let (_, summary) = sweep(&server("a", &["touch=100", "free", "behave=cut"]), 0);
    assert_has(&summary["warnings"], &["hides the request's", "cut short", "server's cache"]);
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
