//! The help and the main outputs, word for word. `INSTA_UPDATE=always cargo test` accepts a change.

use insta::assert_snapshot;

use crate::support::*;

fn printed(desk: &Desk, line: &str) -> String {
    let mut command = desk.command(line);
    command.env("COLUMNS", "100").env("RAYON_NUM_THREADS", "2").env_remove("SSD_BENCH_NO_INSTALL");
    Ran::of(&mut command).stdout.replace(env!("CARGO_PKG_VERSION"), "VERSION")
}

#[test]
fn help() {
    let desk = Desk::new();
    let top = printed(&desk, "--help");
    let listed = top.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let pages = names
        .filter(|name| !["", "help"].contains(name))
        .map(|name| printed(&desk, &format!("{name} --help")));
    assert_snapshot!([top.clone()].into_iter().chain(pages).collect::<Vec<_>>().join("\n----\n"));
}

#[test]
fn estimate_and_explain() {
    let flags =
        "--model mamba2-130m --layers 2 --machine m4-16gb --arms quadratic,chunked --tokens 1k,16k";
    let answers = ["estimate", "explain --dry"]
        .map(|command| printed(&Desk::new(), &format!("{command} {flags}")));
    assert_snapshot!(answers.join("\n----\n"));
}

#[test]
fn report() {
    let desk = Desk::new();
    desk.copy(&in_repository("tests/archives/0.3.0/archive"), "out");
    let terminal = printed(&desk, "report out") + &printed(&desk, "audit out");
    assert_snapshot!(
        terminal
            + "\n----\n"
            + &desk.read("out/report.md").replace(env!("CARGO_PKG_VERSION"), "VERSION")
    );
}
