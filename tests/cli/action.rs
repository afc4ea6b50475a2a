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
    desk.tool("cargo", builds);
    let built = std::fs::read_to_string(install(&desk, &[])).unwrap();
    assert_has(&built, &[env!("CARGO_MANIFEST_DIR"), "install", "--locked --path ."]);
}

#[test]
fn the_first_step_unpacks_an_archive_and_builds_nothing() {
    let desk = Desk::new();
    desk.tool("cargo", "exit 9");
    desk.tool("ssd-bench", "echo packed");
    Ran::of(desk.program("tar").args(["-czf", "a release.tar.gz", "tools/ssd-bench"])).exits(0);
    let program = install(&desk, &[("INSTALL", "a release.tar.gz")]);
    assert!(program.starts_with(desk.path("temporary")));
    Ran::of(&mut desk.program(program.to_str().unwrap())).exits(0).says(&["packed"]);

    let absent = [("INSTALL", "$(touch ran).whl"), ("RUNNER_TEMP", "other")];
    step(&desk, "install", &absent).exits(2).says(&["cannot get $(touch ran).whl"]);
}

#[test]
fn a_result_that_is_not_settled_is_measured_again_with_more_samples() {
    let desk = repository(&format!("[[arm]]\nname = 'engine'\n{ARM}"));
    // The head's first sample alone is high.
    let once =
        "'if grep -q odd \"$0\" && mkdir once; then m=200; else m=50; fi; exec ./fixture touch=$m'";
    desk.write("plan.toml", format!("tokens = [4]\n[[arm]]\nname = 'a'\ncommand = ['sh', '-c', {once}, '{{checkout}}/steps']"));
    let [base, head] = ["even", "odd"].map(|steps| commit(&desk, steps));
    step(&desk, "gate", &[("BASE", &base), ("HEAD", &head)])
        .exits(0)
        .says(&["again with --reps=6"]);
    std::fs::remove_dir(desk.path("once")).unwrap();
    step(&desk, "gate", &[("BASE", &base), ("HEAD", &head), ("MAX_REPS", "3")]).exits(1);
}
