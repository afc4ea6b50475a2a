//! What the driver does with a Python arm, whose interpreter a shell script plays here.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::*;

/// Its dry runs hold 1 MiB of weights and one buffer of 1 MiB a token, and it notes what they were asked.
const INTERPRETER: &str = r#"#!/bin/sh
case "$*" in
*find_engine*) sed "s/COPY/${COPY:-one}/; s/VERSION/$(cat "$0.version" || echo 0.32.2)/" found ;;
*--dry*)
  while read -r asked; do
    echo "$asked $WORD" >> asked
    tokens=${asked#*:} && tokens=${tokens%%,*}
    sed "s/BYTES/$((tokens << 20))/; s/TOKENS/$tokens/" answer
  done ;;
*) echo "mlx-lm 1 prefilled, transformers 1 prefilled" ;;
esac
"#;

pub fn desk_with(device: &str, engine: Value) -> Desk {
    let desk = Desk::new();
    desk.write("python", INTERPRETER);
    std::fs::set_permissions(desk.path("python"), std::fs::Permissions::from_mode(0o755)).unwrap();
    for copy in ["one", "other"] {
        std::fs::create_dir(desk.path(copy)).unwrap();
        desk.write(&format!("{copy}/code.py"), copy);
    }
    desk.write(
        "found",
        json!({"name": "library", "folder": desk.path("COPY"), "engine": engine, "versions": {"mlx": "0.32.3", "mlx-lm": "VERSION"}}).to_string(),
    );
    let kind = json!({"name": "x", "purpose": "activations", "dtype": "u8", "shape": ["TOKENS", 1 << 20], "bytes": "BYTES"});
    let answer = json!({
        "facts": {"engine": {"name": "engine", "device": device}, "weights_bytes": 1 << 20, "runtime_bytes": 300 << 20},
        "ledger": {"kinds": [kind], "buffers": [[0, null]], "events": [1]},
    });
    desk.write(
        "answer",
        format!("{answer}\n").replace("\"BYTES\"", "BYTES").replace("\"TOKENS\"", "TOKENS"),
    );
    desk
}

const ARM: &str = "--arms mlx-lm --python ./python";

#[test]
fn metals_limits_hold_for_an_outside_arm() {
    let limits =
        json!({"device": "Metal", "working_set_bytes": 900 << 20, "max_buffer_bytes": 100 << 20});
    let desk = desk_with("Metal", limits);
    let summary = desk.sweep(&format!("{ARM} --tokens 100,101 --reps 1"), 0);
    assert_eq!(statuses(&summary), ["ok", "not_admitted"]);
    assert_has(&summary["cells"][1]["reason"], &["one buffer of 101.0 MiB"]);
    assert_eq!(desk.json("out/manifest.json")["budget_bytes"], 900 << 20);
    assert_eq!(
        desk.run(&format!("estimate {ARM} --tokens 1 --budget 9GiB --json")).json()["max_tokens"]["mlx-lm"],
        100
    );
}

#[test]
fn the_longest_prompt_has_a_margin_and_a_gpu_does_not_hold_the_interpreter() {
    let estimate = |device| {
        desk_with(device, Value::Null)
            .run(&format!("estimate {ARM} --tokens 10 --budget 1000MiB --json"))
            .json()
    };
    let (cpu, gpu) = (estimate("CPU"), estimate("CUDA"));
    assert_eq!(cpu["calibrated"], false);
    assert_within(number(&cpu["max_tokens"]["mlx-lm"]), 450.0..600.0);
    assert_eq!(
        [&cpu["cells"][0]["predicted_bytes"], &gpu["cells"][0]["predicted_bytes"]],
        [311 << 20, 11 << 20]
    );
    assert_eq!(gpu["cells"][0]["host_bytes"], 300 << 20);
}

#[test]
fn each_dry_run_is_made_once_with_the_workload_and_the_arms_variables() {
    let desk = desk_with("CPU", Value::Null);
    desk.write(
        "plan.toml",
        "[[arm]]\nbuiltin = 'mlx-lm'\npython = './python'\nenv = { WORD = 'own' }",
    );
    let summary = desk.sweep(
        "plan.toml --tokens 5,6 --reps 1 --generate 77 --window 64 --explain --dtype f32",
        0,
    );
    let asked = desk.read("asked");
    assert_eq!(asked.lines().count(), 2);
    assert_has(&asked, &["\"generate\":77", " own"]);
    assert_has(&summary["warnings"], &["--window does nothing"]);
}

#[test]
fn a_dry_run_that_fails_is_reported() {
    let desk = desk_with("CPU", Value::Null);
    desk.write("answer", "{\"error\": \"no such kernel\"}\n");
    let summary = desk.sweep(&format!("{ARM} --tokens 5 --reps 1"), 0);
    assert_has(&summary["warnings"], &["its dry run failed", "no such kernel"]);

    let desk = Desk::with_model("mamba2-f32");
    desk.write("model/model.safetensors", "cut");
    desk.run("estimate --model model").exits(0).says(&["sized from the config alone", "cut off"]);
}

#[test]
fn two_copies_of_a_library_are_named_with_their_hashes() {
    let desk = desk_with("CPU", Value::Null);
    let arm = |copy| {
        format!("[[arm]]\nname = '{copy}'\nbuiltin = 'mlx-lm'\nenv = {{ COPY = '{copy}' }}\n")
    };
    desk.write("plan.toml", ["one", "other"].map(arm).concat());
    let summary = desk.sweep("plan.toml --python ./python --tokens 5 --reps 1", 0);
    let manifest = desk.json("out/manifest.json");
    let hashes = [0, 1].map(|arm| manifest["arms"][arm]["library"]["sha256"].as_str().unwrap());
    assert_has(&summary["warnings"], &["different copies of library", hashes[0], hashes[1]]);
}

#[test]
fn a_dry_run_is_remembered_until_something_that_it_depends_on_changes() {
    let desk = desk_with("CPU", Value::Null);
    let asked_after = |flags: &str| {
        desk.run(&format!("estimate {ARM} --tokens 7 {flags}")).exits(0);
        desk.read("asked").lines().count()
    };
    assert_eq!(["", "", "--cached 5", "--bits 4", "--layers 1"].map(asked_after), [1, 1, 2, 3, 4]);
    desk.write("one/code.py", "patched");
    assert_eq!(asked_after(""), 5);
    let mut found = desk.json("found");
    found["array_folders"] = json!([desk.path("other")]);
    desk.write("found", found.to_string());
    assert_eq!(["", ""].map(asked_after), [6, 6]);
    desk.write("other/code.py", "the array library is patched");
    assert_eq!(asked_after(""), 7);
}

#[test]
#[cfg(target_os = "linux")]
fn a_damaged_entry_of_the_cache_is_traced_again() {
    let desk = desk_with("CPU", Value::Null);
    let peak = || {
        let mut estimate = desk.command(&format!("estimate {ARM} --tokens 7 --json"));
        Ran::of(estimate.env("XDG_CACHE_HOME", desk.path("cache"))).json()["cells"][0]["predicted_bytes"].clone()
    };
    let (first, folder) = (peak(), "cache/ssd-bench/traces");
    desk.files(folder).iter().for_each(|name| desk.write(&format!("{folder}/{name}"), "{}"));
    assert_eq!((peak(), desk.read("asked").lines().count()), (first, 2));
}
