//! `machines`, and whether an estimate fits one.

use serde_json::{Value, json};

use crate::outside_arms::desk_with;
use crate::support::*;

fn known(name: &str) -> Value {
    let listing = Desk::new().run("machines --json").json();
    list(&listing["machines"]).iter().find(|it| it["name"] == name).unwrap().clone()
}

#[test]
fn each_machine_has_ordered_limits_and_a_source() {
    let listing = Desk::new().run("machines --json").json();
    assert_eq!(listing["machines"][0]["name"], "this-host");
    for machine in list(&listing["machines"]) {
        let sizes = ["largest_buffer_bytes", "working_set_bytes", "memory_bytes"];
        assert!(sizes.map(|key| number(&machine[key])).is_sorted(), "{machine}");
        assert_ne!(machine["source"], "");
    }
    assert_within(number(&known("m2-pro-32gb")["working_set_bytes"]) / MIB, 25_550.0..25_570.0);
    assert_has(&known("m4-24gb")["source"], &["derived"]);
}

#[test]
fn a_machine_is_named_in_any_spelling_or_by_its_file() {
    let desk = Desk::new();
    desk.write("my mac.json", format!("\u{feff}{}\r\n", known("m5-max-128gb")));
    for name in ["m5-max-128gb", "'M5 Max 128GB'", "'Apple M5 Max 128 GB'", "'my mac.json'"] {
        let answer = desk.run(&format!("estimate --tokens 9 --json --machine {name}")).json();
        assert_eq!(answer["machine"]["name"], "m5-max-128gb");
    }
    desk.run("estimate --machine m4-pro-32gb").exits(2).says(&["m4-pro-24gb, m4-pro-48gb"]);
    desk.run("estimate --machine rtx-4090").exits(2).says(&["do not run on CUDA"]);
    desk.write("bad.json", "{}");
    desk.run("estimate --machine bad.json").exits(2).says(&["machines --json"]);
}

#[test]
fn a_cell_names_the_limit_that_it_passes_and_the_cure() {
    // The arm holds one buffer of 1 MiB a token.
    let desk = desk_with("Metal", Value::Null);
    let cells = |flags: &str| {
        let line = format!("estimate --arms mlx-lm --python ./python --json {flags}");
        desk.run(&line).json()["cells"].clone()
    };
    let limits = |cells: Value| -> Vec<_> {
        list(&cells).iter().map(|it| json!([it["fits"], it["limit"]])).collect()
    };
    assert_eq!(
        limits(cells("--machine m2-pro-32gb --tokens 18k,20k,30k")),
        [json!([true, null]), json!([false, "largest_buffer"]), json!([false, "memory"])]
    );
    assert_eq!(
        limits(cells("--machine m2-pro-32gb --budget 1GiB --tokens 1k")),
        [json!([false, "memory"])]
    );

    let mut tight = known("m2-pro-32gb");
    (tight["working_set_bytes"], tight["largest_buffer_bytes"]) =
        (json!(1u64 << 30), json!(1u64 << 35));
    desk.write("tight.json", tight.to_string());
    let cells = cells("--machine tight.json --tokens 1k,28k");
    assert_eq!(cells[0]["cure"], "sudo sysctl iogpu.wired_limit_mb=1792");
    assert_eq!(cells[1]["cure"], Value::Null, "that would leave the system no room");
}

#[test]
fn a_built_in_arm_refuses_a_load_that_it_cannot_run() {
    for (command, flag) in [("estimate", "--cached"), ("sweep", "--concurrency")] {
        Desk::new().run(&format!("{command} {flag} 4")).exits(2).says(&["cannot do", flag]);
    }
}
