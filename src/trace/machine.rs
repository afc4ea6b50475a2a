//! A machine as data: its device, its limits, and its chip.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use ustr::Ustr;

use super::Device;
use crate::archive::protocol::EngineFacts;
use crate::process::probe::mac::Mac;
use crate::process::probe::{gpu, host, os};
use crate::util::files;
use crate::util::spelling::suggestion;
use crate::util::units::GIB;

pub const THIS_HOST: &str = "this-host";

/// A computer that a model may run on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    pub device: Device,
    #[serde(default)]
    pub chip: Option<Chip>,
    pub memory_bytes: u64,
    /// What an engine may use of that.
    pub working_set_bytes: u64,
    pub largest_buffer_bytes: u64,
    /// The free RAM beside a discrete GPU, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_memory_bytes: Option<u64>,
    #[serde(default)]
    pub source: String,
    /// Whether its working set was worked out from others', and not read on such a machine.
    #[serde(default)]
    pub derived: bool,
}

/// Like `M4 Pro`, or an NVIDIA card's compute capability, like `sm_89`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Chip(pub Ustr);

#[derive(Deserialize)]
struct Catalogue {
    chips: BTreeMap<String, Vec<u64>>,
    working_sets: BTreeMap<String, WorkingSet>,
    cards: BTreeMap<String, Card>,
}

#[derive(Deserialize)]
struct WorkingSet {
    gib: f64,
    source: String,
    #[serde(default)]
    derived: bool,
}

#[derive(Deserialize)]
struct Card {
    gib: u64,
    chip: Chip,
    usable: f64,
}

impl Default for Chip {
    /// This Mac's. Elsewhere, the one that holds the most: it has the larger command buffers and
    /// the fewer fused kernels.
    fn default() -> Self {
        os::mac().map_or(Self("M4 Max".into()), |mac| Self::of(&mac))
    }
}

/// The last letter of a GPU's architecture, on which MLX switches. A Pro chip reports a Max's.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum GpuSize {
    Phone,
    Base,
    Large,
    Ultra,
}

/// MLX uses a GPU's matrix units only from this macOS on, and only in a build that targets it.
pub const MATRIX_UNITS_OS: (u32, u32) = (26, 2);

impl Chip {
    /// The chip whose kernels MLX runs on this Mac.
    fn of(mac: &Mac) -> Self {
        let chip = Self(mac.chip.trim_start_matches("Apple ").into());
        if mac.os_version < MATRIX_UNITS_OS { chip.without_matrix_units() } else { chip }
    }

    /// The M4 of the same size, in place of a later chip.
    pub fn without_matrix_units(self) -> Self {
        if !self.has_matrix_units() {
            return self;
        }
        Self(self.0.split_once(' ').map_or("M4".into(), |(_, size)| format!("M4 {size}").into()))
    }

    pub fn gpu_size(self) -> GpuSize {
        match self.0.split_once(' ') {
            _ if self.0.starts_with('A') => GpuSize::Phone,
            Some((_, "Ultra")) => GpuSize::Ultra,
            Some((_, "Pro" | "Max")) => GpuSize::Large,
            _ => GpuSize::Base,
        }
    }

    /// The kernels, and the Mi elements, after which MLX commits a command buffer
    /// (`mlx/backend/metal/device.cpp`).
    pub fn command_buffer_limits(self) -> (usize, usize) {
        match self.gpu_size() {
            GpuSize::Phone => (20, 40),
            GpuSize::Base => (40, 40),
            GpuSize::Large | GpuSize::Ultra => (50, 50),
        }
    }

    /// 4 for any M4, and for the A18, which has the same GPU cores.
    pub fn generation(self) -> u32 {
        let number = |letter| self.0.strip_prefix(letter)?.split(' ').next()?.parse::<u32>().ok();
        number('M').or_else(|| number('A')?.checked_sub(14)).unwrap_or(0)
    }

    /// From the M5 on, a GPU has units for matrices, and MLX has other kernels for them.
    pub fn has_matrix_units(self) -> bool {
        self.generation() >= if self.gpu_size() == GpuSize::Phone { 6 } else { 5 }
    }
}

fn catalogue() -> Result<Catalogue> {
    Ok(toml::from_str(include_str!("../../assets/machines.toml"))?)
}

impl Catalogue {
    fn mac(&self, chip: &str, gb: u64) -> Option<Machine> {
        let WorkingSet { gib, source, derived } = self.working_sets.get(&gb.to_string())?;
        let working_set_bytes = (gib * GIB as f64) as u64;
        Some(Machine {
            name: format!("{}-{gb}gb", chip.to_lowercase().replace(' ', "-")),
            device: Device::Metal,
            chip: Some(Chip(chip.into())),
            memory_bytes: gb * GIB,
            working_set_bytes,
            largest_buffer_bytes: working_set_bytes / 4 * 3,
            host_memory_bytes: None,
            source: format!("{}{source}", if *derived { "derived: " } else { "" }),
            derived: *derived,
        })
    }
}

impl Machine {
    /// One whose device has no limit of its own for one buffer.
    fn plain(name: &str, device: Device, memory_bytes: u64, usable: u64, source: &str) -> Self {
        Self {
            name: name.into(),
            device,
            chip: None,
            memory_bytes,
            working_set_bytes: usable,
            largest_buffer_bytes: usable,
            host_memory_bytes: None,
            source: source.into(),
            derived: false,
        }
    }

    pub fn known() -> Result<Vec<Self>> {
        let catalogue = catalogue()?;
        let sold = catalogue
            .chips
            .iter()
            .flat_map(|(chip, sizes)| sizes.iter().map(move |&gb| (chip, gb)));
        let macs = sold.map(|(chip, gb)| {
            catalogue.mac(chip, gb).with_context(|| format!("no working set for {gb} GB"))
        });
        let cards = catalogue.cards.iter().map(|(name, card)| {
            let (bytes, source) =
                (card.gib * GIB, "derived: NVIDIA's stated size, less an allowance for the driver");
            let plain =
                Self::plain(name, Device::Cuda, bytes, (bytes as f64 * card.usable) as u64, source);
            Ok(Self { chip: Some(card.chip), derived: true, ..plain })
        });
        macs.chain(cards).collect()
    }

    /// One for each of its devices, with any GPU first.
    pub fn of_this_host() -> Vec<Self> {
        let (host, mac) = (host::describe(), os::mac().and_then(|mac| Self::of_mac(&mac)));
        let card = gpu::first_card().map(|card| Self {
            chip: card.capability.map(|it| Chip(format!("sm_{it}").into())),
            host_memory_bytes: Some(host::available_bytes()),
            ..Self::plain(
                "",
                Device::Cuda,
                card.total_bytes,
                card.free_bytes,
                "what NVML reports as free now",
            )
        });
        let cpu = Self::plain(
            "",
            Device::Cpu,
            host.memory_bytes,
            host::available_bytes(),
            "what the system reports as available now",
        );
        let mut machines: Vec<_> = mac.into_iter().chain(card).chain([cpu]).collect();
        for (index, machine) in machines.iter_mut().enumerate() {
            machine.name = if index == 0 { THIS_HOST.into() } else { format!("{THIS_HOST}-cpu") };
        }
        machines
    }

    /// Its limits depend on the version of macOS and on `iogpu.wired_limit_mb`, so they are Metal's own.
    fn of_mac(mac: &Mac) -> Option<Self> {
        let metal = mac.metal?;
        Some(Self {
            chip: Some(Chip::of(mac)),
            largest_buffer_bytes: metal.largest_buffer_bytes,
            ..Self::plain(
                THIS_HOST,
                Device::Metal,
                mac.memory_bytes,
                metal.working_set_bytes,
                "Metal",
            )
        })
    }

    /// This Mac, with the limits that Metal gave an engine.
    pub fn as_reported_by(engine: &EngineFacts) -> Option<Self> {
        let (memory_bytes, working_set) =
            (host::describe().memory_bytes, engine.working_set_bytes?);
        Some(Self {
            chip: Some(Chip::default()),
            largest_buffer_bytes: engine.max_buffer_bytes.unwrap_or(working_set),
            ..Self::plain(THIS_HOST, Device::Metal, memory_bytes, working_set, "Metal")
        })
    }

    /// From its name, however that is spaced, or from a file of JSON.
    pub fn parse(text: &str) -> Result<Self> {
        if Path::new(text).is_file() || text.to_lowercase().ends_with(".json") {
            let machine: Self =
                files::read_json(Path::new(text), "one entry of `ssd-bench machines --json`")?;
            ensure!(
                machine.working_set_bytes.min(machine.largest_buffer_bytes) > 0
                    && machine.working_set_bytes <= machine.memory_bytes,
                "{text}: its limits must be above zero, and its working set within its memory"
            );
            let in_its_name = || {
                catalogue()
                    .ok()?
                    .chips
                    .into_keys()
                    .rfind(|chip| letters(&machine.name).starts_with(&letters(chip)))
            };
            return Ok(Self {
                chip: machine.chip.or_else(|| Some(Chip(in_its_name()?.into()))),
                ..machine
            });
        }
        let all = [Self::known()?, Self::of_this_host()].concat();
        let asked = ["apple", "nvidia", "geforce"]
            .iter()
            .fold(letters(text), |it, brand| it.replace(brand, ""));
        let with_size = |it: &Self| format!("{}{}gb", letters(&it.name), it.memory_bytes / GIB);
        if let Some(found) =
            all.iter().find(|it| letters(&it.name) == asked || with_size(it) == asked)
        {
            return Ok(found.clone());
        }
        let names = || all.iter().map(|it| it.name.as_str());
        let is_of_that_chip = |name: &&str| {
            name.rsplit_once('-').is_some_and(|(chip, _)| {
                asked
                    .strip_prefix(&letters(chip))
                    .is_some_and(|size| size.chars().all(|c| "0123456789gb".contains(c)))
            })
        };
        let advice = match names().filter(is_of_that_chip).collect::<Vec<_>>() {
            sizes if sizes.is_empty() => suggestion(text, names()),
            sizes => format!("that one comes as {}", sizes.join(", ")),
        };
        bail!("there is no machine `{text}`: {advice}. `ssd-bench machines` lists them all")
    }
}

fn letters(name: &str) -> String {
    name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "")
}

#[test]
fn a_macs_limits_and_kernels_follow_what_it_reports() {
    use crate::process::probe::mac::MetalLimits;

    let metal = MetalLimits { working_set_bytes: 21 * GIB, largest_buffer_bytes: 16 * GIB };
    let (chip, memory_bytes) = ("Apple M5 Pro".to_owned(), 32 * GIB);
    let mac = Mac { os_version: (26, 1), chip, memory_bytes, metal: Some(metal) };
    let machine = Machine::of_mac(&mac).unwrap();
    assert_eq!((machine.working_set_bytes, machine.largest_buffer_bytes), (21 * GIB, 16 * GIB));
    assert_eq!(machine.chip.unwrap().0, "M4 Pro");
    assert_eq!(Chip::of(&Mac { os_version: (27, 0), ..mac.clone() }).0, "M5 Pro");
    assert!(Machine::of_mac(&Mac { metal: None, ..mac }).is_none());
}
