//! Nothing recorded is lost.

use std::fs;
use std::process::Child;

use crate::support::*;

const SWEEP: &str = "sweep plan.toml --tokens 1,2 --reps 2 --out out";

/// A sweep whose third sample waits for as long as the file `hold` exists.
fn held() -> (Desk, Child) {
    let desk = Desk::with_plan("[[arm]]\nname = 'a'\ncommand = ['sh', 'run.sh', '{tokens}']");
    desk.write(
        "run.sh",
        "if [ $1 = 2 ] && [ -e hold ]; then ./fixture pid=pids sleep=90000; fi; echo done",
    );
    desk.write("hold", "");
    let driver = desk.spawn(SWEEP);
    wait_until("the third sample runs", || !desk.pids().is_empty());
    (desk, driver)
}

#[test]
fn ctrl_c_stops_the_children_and_reports_what_there_is() {
    let (desk, mut driver) = held();
    signal("-INT", &driver.id().to_string());
    assert_eq!(driver.wait().unwrap().code(), Some(1));
    desk.assert_nothing_lives();
    assert_eq!(statuses(&desk.json("out/summary.json")), ["ok", "pending"]);
    assert_has(&desk.read("out/report.md"), &["--resume"]);
    desk.run("audit out").exits(0);
}

#[test]
fn a_killed_driver_leaves_no_worker_and_resumes_past_a_torn_line() {
    let (desk, mut driver) = held();
    desk.run(&format!("{SWEEP} --resume")).exits(2).says(&["another ssd-bench is writing"]);
    driver.kill().unwrap();
    driver.wait().unwrap();
    desk.assert_nothing_lives();

    let kept = desk.read("out/samples.jsonl");
    assert_eq!(kept.lines().count(), 2);
    desk.write("out/samples.jsonl", format!("{kept}{{\"arm\":\"a\",\"tok"));
    fs::remove_file(desk.path("hold")).unwrap();
    desk.run(SWEEP).exits(2).says(&["add --resume"]);
    desk.run(&format!("{SWEEP} --resume")).exits(0);
    assert!(desk.read("out/samples.jsonl").starts_with(&kept));
    assert_eq!(desk.samples().len(), 4);
    desk.run("audit out").exits(0);
}

#[test]
fn resume_refuses_a_changed_plan_script_or_checkpoint() {
    let desk = Desk::with_model("mamba2-f32");
    desk.write(
        "plan.toml",
        "model = 'model'\n[[arm]]\nname = 'a'\ncommand = ['sh', 'run.sh', '{model}']",
    );
    desk.write("run.sh", "true");
    desk.run(SWEEP).exits(0);
    let refuses = |flags: &str, what: &str| {
        desk.run(&format!("{SWEEP} --resume {flags}")).exits(2).says(&[what, "has changed"])
    };
    refuses("--generate 3", "the plan");
    desk.write("run.sh", "false");
    refuses("", "binary or script");
    desk.edit_json("model/config.json", |config| config["chunk_size"] = 8.into());
    refuses("", "the checkpoint");
    assert_eq!(desk.samples().len(), 4);
}

#[test]
fn a_write_that_finds_no_room_leaves_the_archive_readable() {
    let desk = Desk::with_plan(&arm("command", "a", &["say=x"]));
    let sweep = "sweep plan.toml --tokens 1 --reps 30 --out out";
    // A limit on file size stands in for a full disk, which would take privileges to make.
    let limited = format!("ulimit -f 16; exec \"$0\" {sweep}");
    Ran::of(desk.program("sh").args(["-c", &limited, BINARY]))
        .exits(2)
        .says(&["cannot write", "--resume"]);
    assert!((1..30).contains(&desk.samples().len()));
    desk.run("report out").exits(1).says(&["unfinished"]);
    desk.run(&format!("{sweep} --resume")).exits(0);
    desk.run("audit out").exits(0);
}
