//! The scripts of the GitHub Action, as a runner would start them.

use std::path::Path;

use crate::revisions::*;
use crate::support::*;

fn step(desk: &Desk, script: &str, variables: &[(&str, &str)]) -> Ran {
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut command = desk.program(in_repository("scripts/action").join(script).to_str().unwrap());
    command.env("PATH", path).env("GITHUB_STEP_SUMMARY", "summary").env("OUT", desk.path("out"));
    Ran::of(
        command.envs([("PLAN", "plan.toml"), ("FAIL_ABOVE", "5%")]).envs(variables.iter().copied()),
    )
}

#[test]
fn the_gate_fails_on_a_regression_and_writes_the_summary() {
    let desk = repository(&format!("[[arm]]\nname = 'engine'\n{ARM}"));
    let [base, same, worse] = [LINEAR, LINEAR, QUADRATIC].map(|steps| commit(&desk, steps));
    step(&desk, "gate", &[("BASE", &base), ("HEAD", &same)]).exits(0);
    step(&desk, "gate", &[("BASE", &base), ("HEAD", &worse)]).exits(1);
    assert_has(&desk.read("summary"), &["memory rose by", &format!("{base} against {worse}")]);
    desk.run("audit out/head").exits(0);
}

#[test]
fn no_input_is_run_and_a_gate_that_could_not_fail_is_refused() {
    let desk = repository(&format!("[[arm]]\nname = 'engine'\n{ARM}"));
    let head = commit(&desk, LINEAR);
    let honest = [("BASE", head.as_str()), ("HEAD", &head)];
    for name in ["PLAN", "FAIL_ABOVE", "BASE", "HEAD"] {
        let ran = step(&desk, "gate", &[honest[0], honest[1], (name, "$(touch ran); touch ran")]);
        assert!(ran.code > Some(1) && !desk.path("ran").exists(), "{name}: {}", ran.stderr);
    }
    desk.write("plan.toml", arm("command", "a", &[]));
    step(&desk, "gate", &honest).exits(2).says(&["--rev needs an arm that runs {checkout}"]);
}

fn with_program(desk: &Desk, name: &str, script: &str) {
    std::fs::create_dir_all(desk.path("tools")).unwrap();
    let path = desk.path(&format!("tools/{name}"));
    std::fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
}

/// Runs the first step where no ssd-bench is on the PATH, and returns what it put there.
fn install(desk: &Desk, variables: &[(&str, &str)]) -> std::path::PathBuf {
    let [temporary, listed] =
        ["temporary", "path"].map(|name| desk.path(name).display().to_string());
    let path = format!("{}:/usr/bin:/bin", desk.path("tools").display());
    let runner = [("PATH", &*path), ("RUNNER_TEMP", &temporary), ("GITHUB_PATH", &listed)];
    step(desk, "install", &[&runner, variables].concat()).exits(0);
    Path::new(desk.read("path").trim()).join("ssd-bench")
}

#[test]
fn the_first_step_builds_this_checkout_where_there_is_no_binary() {
    let desk = Desk::new();
    let builds =
        r#"for root; do :; done; mkdir -p "$root/bin" && echo "$PWD $*" > "$root/bin/ssd-bench""#;
    with_program(&desk, "cargo", builds);
    let built = std::fs::read_to_string(install(&desk, &[])).unwrap();
    assert_has(&built, &[env!("CARGO_MANIFEST_DIR"), "install", "--locked --path ."]);
}
