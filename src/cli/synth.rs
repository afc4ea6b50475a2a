use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::flags::{parse_bits, parse_group_size};
use super::output::print;
use crate::analysis::Verdict;
use crate::archive::writer;
use crate::model::{ModelRef, presets, synth};
use crate::util::{interrupt, units};

/// Write a checkpoint of synthetic weights in a real model's shape and format
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench synth nemotron-3-nano-30b-a3b --layers 7 --bits 4 --out slice
  ssd-bench synth config.json --out noise")]
pub struct Args {
    #[arg(value_name = "PRESET|CONFIG.json", help = format!("A config file, or one of: {}", presets::NAMES.join(", ")))]
    shape: String,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Quantize to N bits, as mlx-lm does
    #[arg(long, value_name = "N", value_parser = parse_bits)]
    bits: Option<usize>,
    /// The quantization group size [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_group_size, requires = "bits")]
    group_size: Option<usize>,
    /// Keep only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// The same seed gives the same bytes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

pub fn run(args: Args) -> Result<Verdict> {
    writer::refuse_archives(&args.out)?;
    let model = ModelRef::parse(&args.shape);
    let known = model.is_only_a_shape() || Path::new(&args.shape).exists();
    ensure!(known, "{model} is neither a file nor a preset ({})", presets::NAMES.join(", "));
    let config = model
        .config()?
        .reshaped(args.layers, args.bits.map(|bits| synth::Packing::new(bits, args.group_size)))?;
    interrupt::catch()?;
    let bytes = synth::write(config, args.seed, &args.out)?;
    print(&format!("Wrote {} of synthetic weights to {}", units::size(bytes), args.out.display()))?;
    Ok(Verdict::Pass)
}
