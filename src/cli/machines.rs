use anyhow::Result;
use serde_json::json;

use super::output::{print, print_json};
use crate::analysis::Verdict;
use crate::report::document::{Block, Table};
use crate::report::terminal;
use crate::trace::machine::Machine;
use crate::util::units::size;

/// List the machines that --machine takes, and this host
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ssd-bench machines\n  ssd-bench machines --json | jq '.machines[0]' > mine.json"
)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    let machines = [Machine::of_this_host(), Machine::known()?].concat();
    if args.json {
        return print_json(&json!({"machines": machines})).map(|()| Verdict::Pass);
    }
    let rows = machines.iter().map(|it| {
        let sizes = [it.memory_bytes, it.working_set_bytes, it.largest_buffer_bytes].map(size);
        [&[it.name.clone(), it.device.name().into()][..], &sizes, std::slice::from_ref(&it.source)]
            .concat()
    });
    let headers = ["machine", "device", ">memory", ">working set", ">largest buffer", "source"];
    print(&terminal::render(&[Block::Table(Table::new(&headers, rows))])).map(|()| Verdict::Pass)
}
