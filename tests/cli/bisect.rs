//! `bisect`, on repositories that the tests make.

use crate::revisions::*;
use crate::support::*;

fn history(steps: &[&str]) -> (Desk, Vec<String>) {
    let desk = repository(&format!("[[arm]]\nname = 'engine'\n{ARM}"));
    let commits = steps.iter().map(|steps| commit(&desk, steps)).collect();
    (desk, commits)
}

fn search(commits: &[String]) -> String {
    format!("bisect plan.toml --good {} --bad main --out out --json", commits[0])
}

#[test]
fn it_finds_the_commit_among_thirty_past_two_that_do_not_build() {
    let mut steps = [[LINEAR; 19].as_slice(), &[QUADRATIC; 11]].concat();
    (steps[14], steps[22]) = (BROKEN, BROKEN);
    let (desk, commits) = history(&steps);
    desk.write("steps", "work in progress");
    let before = state(&desk);
    let found = desk.run(&search(&commits)).json();
    assert_eq!(found["first_bad"], commits[19]);
    let results: Vec<_> = list(&found["steps"]).iter().map(|step| &step["result"]).collect();
    assert!(results.iter().any(|it| *it == "skip"), "{found}");
    assert!(results.iter().filter(|it| **it != "skip").count() <= 9, "{found}");
    assert_eq!(state(&desk), before);
    desk.run("audit out/first-bad").exits(0);
    assert_has(&desk.read("out/first-bad/report.md"), &[&commits[18], &commits[19]]);
    assert_has(&desk.read("out/bisect.svg"), &["Process peak by commit"]);
}

#[test]
fn ctrl_c_leaves_the_repository_alone_and_the_search_goes_on_later() {
    let slow = "pid=pids sleep=300 touch=L square=L say=x";
    let (desk, commits) = history(&[LINEAR, LINEAR, slow, slow, QUADRATIC]);
    let (before, mut running) = (state(&desk), desk.spawn(&search(&commits)));
    wait_until("a commit in between runs", || !desk.pids().is_empty());
    signal("-INT", &running.id().to_string());
    assert_eq!(running.wait().unwrap().code(), Some(1));
    desk.assert_nothing_lives();
    assert_eq!(state(&desk), before);
    assert_eq!(desk.run(&search(&commits)).json()["first_bad"], commits[2]);
    assert!(desk.read("builds").lines().count() <= commits.len());
}

#[test]
fn it_follows_a_merge_into_the_branch() {
    let (desk, commits) = history(&[LINEAR, LINEAR]);
    desk.git("switch -c side");
    let culprit = [LINEAR, QUADRATIC, QUADRATIC].map(|steps| commit(&desk, steps))[1].clone();
    desk.git("switch main");
    desk.git("commit --allow-empty -m other");
    desk.git("merge --no-edit side");
    assert_eq!(desk.run(&search(&commits)).json()["first_bad"], culprit);
}

#[test]
fn skipped_commits_that_hide_the_answer_are_listed() {
    let (desk, commits) = history(&[LINEAR, "exit=1", BROKEN, QUADRATIC]);
    desk.run(&search(&commits)).exits(1);
    let found = desk.json("out/bisect.json");
    assert!(found["first_bad"].is_null());
    assert_has(&found["candidates"], &[&commits[1], &commits[2], &commits[3]]);
}

#[test]
fn both_ends_are_checked_first() {
    let (desk, commits) = history(&[LINEAR, QUADRATIC, LINEAR]);
    desk.run(&search(&commits)).exits(2).says(&["--bad is not bad"]);
    let (desk, commits) = history(&[BROKEN, QUADRATIC]);
    desk.run(&search(&commits)).exits(2).says(&["the good commit cannot be measured"]);
}

#[test]
fn a_commit_that_runs_out_of_memory_is_bad() {
    let (desk, commits) = history(&[LINEAR, LINEAR, "allocate-too-much", "allocate-too-much"]);
    let found = desk.run(&format!("{} --tokens 5 --reps 2 --budget 1GiB", search(&commits))).json();
    assert_eq!(found["first_bad"], commits[2]);
    let plan = &desk.json("out/first-bad/manifest.json")["plan"];
    assert_eq!([&plan["tokens"][0], &plan["reps"], &plan["budget_bytes"]], [5, 2, 1 << 30]);
}

#[test]
fn nothing_stale_is_replayed() {
    let desk = repository("[[arm]]\nname = 'a'\ncommand = ['sh', 'run.sh', '{checkout}/steps']");
    let commits = ["1 1", "30 1", "30 30", "30 30"].map(|amounts| commit(&desk, amounts));
    let touching = |field| {
        format!(
            "test -e broken && grep -q '30 1' \"$1\" && exit 1\nexec ./fixture touch=$(cut -d' ' -f{field} \"$1\")"
        )
    };
    desk.write("run.sh", touching(1));
    desk.write("broken", "");
    desk.run(&search(&commits)).exits(1);
    std::fs::remove_file(desk.path("broken")).unwrap();
    assert_eq!(desk.run(&search(&commits)).json()["first_bad"], commits[1]);

    desk.write("run.sh", touching(2));
    assert_eq!(desk.run(&search(&commits)).json()["first_bad"], commits[2]);
    assert_has(&desk.read("out/first-bad/report.md"), &[&commits[2]]);
}
