//! `llama.cpp` as an arm: `llama-fit-params` for its dry runs, and `llama-server` for its samples.

mod build;
mod dry;
mod graph;
pub mod log;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::memo::{Known, Memo};
use super::remedy::{Remedy, Symptom};
use super::spec::Spec;
use super::subject::Subject;
use super::tier::Tier;
use super::{Arm, Place, Shared};
use crate::archive::key::CONCURRENCY;
use crate::archive::manifest::ArmFacts;
use crate::archive::plan::{Api, ArmPlan, Runner, Server};
use crate::archive::trace::Trace;
use crate::model::prompt::Encoder;
use crate::model::source::{NO_GGUF, Need};
use crate::trace::{CACHE_STRIDE, Device, DryRuns, Workload};
use crate::util::spelling::position;
use crate::util::units;
use build::{Build, SERVER, printed_by};
use dry::DryLoad;
use log::Log;

const DRY_LOADER: &str = "llama-fit-params";
/// Its own `-ub` and `-b`.
const DEFAULT_STEP: usize = 512;
const DEFAULT_BATCH: usize = 2048;
/// The copies of a recurrent state or a sliding window that a slot may keep, to go back to.
const CHECKPOINTS: u64 = 2;
const READY_SECONDS: f64 = 600.0;

#[derive(Clone, Debug)]
struct Settings {
    step: usize,
    is_flash: bool,
    kv: &'static str,
    gpu_layers: Option<usize>,
    is_swa_full: bool,
}

#[derive(Clone)]
struct LlamaCpp {
    spec: Spec,
    settings: Settings,
    shared: Shared,
    /// These two are known once it has been found.
    build: Option<Build>,
    will_run: bool,
}

pub fn read(spec: &Spec, shared: &Shared) -> Result<Box<dyn Arm>> {
    spec.takes_only(&["step", "attention", "kv", "gpu_layers", "swa_full", "bin"])?;
    let choice = |key, what, names: &[&'static str]| -> Result<&str> {
        Ok(names[spec.get(key, |text| position(text, what, names))?.unwrap_or(0)])
    };
    let layers = |text: &str| text.parse::<u16>().context("it must be a number of layers");
    let settings = Settings {
        step: spec.get("step", units::parse_tokens)?.unwrap_or(DEFAULT_STEP),
        is_flash: choice("attention", "a kind of attention", &["flash", "plain"])? == "flash",
        kv: choice("kv", "a type for the cache", &["f16", "q8_0", "q4_0"])?,
        gpu_layers: spec.get("gpu_layers", layers)?.map(Into::into),
        is_swa_full: choice("swa_full", "a truth value", &["false", "true"])? == "true",
    };
    Ok(Box::new(LlamaCpp {
        spec: spec.clone(),
        settings,
        shared: shared.clone(),
        build: None,
        will_run: false,
    }))
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

impl LlamaCpp {
    fn build(&self) -> Result<&Build> {
        self.build.as_ref().context("llama.cpp has not been looked for")
    }

    /// Those that size its buffers on `device`, for a cache of `context` tokens in all its `slots`.
    fn flags(&self, device: Device, context: &str, slots: usize) -> Result<Vec<String>> {
        let Settings { step, is_flash, kv, gpu_layers, is_swa_full } = self.settings;
        let flash = if is_flash { "on" } else { "off" };
        let mut flags = format!("-c {context} -np {slots} -ub {step} -fa {flash}");
        let added = [
            (step > DEFAULT_BATCH, format!(" -b {step}")),
            (kv != "f16", format!(" -ctk {kv}")),
            // Only flash attention can read quantized values.
            (kv != "f16" && is_flash, format!(" -ctv {kv}")),
            (is_swa_full, " --swa-full".into()),
            (
                device != Device::Cpu,
                format!(" -ngl {}", gpu_layers.map_or("all".into(), |it| it.to_string())),
            ),
            (device == Device::Cpu && self.build()?.gpu().is_some(), " -dev none".into()),
        ];
        flags.extend(added.into_iter().filter(|(applies, _)| *applies).map(|(_, flag)| flag));
        Ok(words(&flags))
    }

    /// Those of the server alone, which keep it to what was predicted. Weights that are mapped may be
    /// held twice on a CPU, and a Mac leaves them out of a process's footprint.
    fn bounding_flags(&self, reads_weights: bool) -> Result<Vec<String>> {
        let read = if reads_weights { self.build()?.flags_to_read_weights() } else { "" };
        Ok(words(&format!("--fit off --cache-ram 0 --ctx-checkpoints {CHECKPOINTS} {read}")))
    }

    fn dry_load(&self, hollow: &Path, device: Device, workload: Workload) -> Result<Command> {
        let build = self.build()?;
        let on = if device == build.device { device } else { Device::Cpu };
        let mut command = build.command(DRY_LOADER)?;
        command.env("GGML_SCHED_DEBUG", "2").arg("-m").arg(hollow);
        command.args(self.flags(on, &workload.cache_tokens().to_string(), workload.concurrency)?);
        // With a target that anything meets, it changes no setting, and ends only after its whole log.
        command.args(words("--fit-target -1000000000 -v --no-log-prefix --log-colors off"));
        Ok(command)
    }

    /// What the server logs of the settings with which it really runs.
    fn markers(&self, slots: usize) -> Vec<String> {
        let Settings { step, is_flash, kv, .. } = self.settings;
        // A step is never longer than the cache.
        let caches = (CACHE_STRIDE..step).step_by(CACHE_STRIDE);
        let steps: Vec<_> = caches.chain([step]).map(|it| it.to_string()).collect();
        vec![
            format!("flash_attn += {}", if is_flash { "enabled" } else { "disabled" }),
            format!("n_ubatch += ({})$", steps.join("|")),
            format!("n_seq_max += {slots}$"),
            format!(r"K \({kv}\)|n_head_kv += 0$"),
            "compute buffer size".into(),
        ]
    }
}

impl Arm for LlamaCpp {
    fn spec(&self) -> Option<&Spec> {
        Some(&self.spec)
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Gguf)
    }

    fn find_engine(&mut self, place: &Place, will_run: bool) -> Result<ArmFacts> {
        static BUILDS: Known<Build> = Known::new();
        let bin = self.spec.text("bin");
        let build = match will_run {
            true => Build::find(bin, place)?,
            false => BUILDS.recall_or(format!("{bin:?} {place:?}"), || Build::find(bin, place))?,
        };
        let (tuning, settings) = (self.shared.tuning, &self.settings);
        let is_tuned = tuning.chunk_size.or(tuning.window).is_some() || tuning.dtype.is_some();
        let remarks = [
            is_tuned.then(|| "--chunk-size, --window and --dtype do nothing to llama.cpp".into()),
            (settings.kv != "f16" && !settings.is_flash).then(|| {
                "`kv` quantizes only the keys, since quantized values need flash attention".into()
            }),
            build.gpu().filter(|_| build.device == Device::Cpu).map(|name| {
                format!("its device {name} is not used, since only Metal and CUDA are known here")
            }),
        ];
        let engine = Some(build.facts(build.device));
        (self.build, self.will_run) = (Some(build), will_run);
        Ok(ArmFacts {
            engine,
            remarks: remarks.into_iter().flatten().collect(),
            ..ArmFacts::default()
        })
    }

    fn fill_plan(&self, plan: &mut ArmPlan, subject: &Subject) -> Result<()> {
        ensure!(subject.gguf.is_some(), NO_GGUF);
        let (build, Workload { cached, concurrency, .. }) =
            (self.build()?, self.shared.load.workload(0, 0));
        if concurrency > 1 {
            plan.parameters.insert(CONCURRENCY.into(), concurrency.into());
        }
        let command = [
            vec![build.word(SERVER)],
            words("-m {model} --host 127.0.0.1 --port {port} -lv 4"),
            self.flags(build.device, "{cache_tokens}", concurrency)?,
            self.bounding_flags(true)?,
        ];
        plan.runner = Runner::Server(Server {
            command: command.concat(),
            ready: None,
            ready_timeout_seconds: READY_SECONDS,
            api: Api::LlamaServer,
            body: [("ignore_eos".to_owned(), true.into())].into_iter().collect(),
            // The server warms itself up.
            warmup: false,
            cached,
            requests: None,
            settle_seconds: None,
            served_model: None,
            api_key: None,
        });
        plan.require.extend(self.markers(concurrency));
        Ok(())
    }

    fn encoder(&self, subject: &Subject) -> Option<Encoder> {
        let (build, model) = (self.build.clone()?, subject.folder.clone());
        Some(Box::new(move |text| {
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, text)?;
            let mut command = build.command("llama-tokenize")?;
            command.arg("-m").arg(&model).arg("-f").arg(file.path());
            let said = printed_by(
                command.args(words("--ids --log-disable --no-escape --no-parse-special")),
            )?;
            let ids = said.lines().find_map(|line| serde_json::from_str(line).ok());
            ids.with_context(|| build::unreadable("it gave no tokens", &said))
        }))
    }

    fn dry_runs<'a>(&self, subject: &'a Subject, _: &Place) -> Result<DryRuns<'a>> {
        let (gguf, build) = (subject.gguf.as_ref().context(NO_GGUF)?, self.build()?.clone());
        let device = subject.supposing.device.unwrap_or(build.device);
        let mut memo = Memo::default();
        if !self.will_run {
            let program = (build.path(DRY_LOADER)?.metadata()?.modified()?, &build.version);
            let rest = (program, &self.settings, device, gguf.sha256());
            memo = Memo::lasting(&build.command(DRY_LOADER)?, rest)?;
        }
        let scratch =
            tempfile::tempdir().context("cannot make a temporary folder: check TMPDIR")?;
        let hollow = gguf
            .write_hollow(scratch.path())
            .context("cannot write a sparse file: check TMPDIR")?;
        let arm = self.clone();
        Ok(Box::new(move |asked| {
            let _lives_as_long = &scratch;
            // Nothing but the size of its cache tells one load from another.
            let tokens = asked.cache_tokens() / asked.concurrency;
            let workload = Workload { tokens, generate: 0, cached: 0, ..asked };
            ensure!(
                i32::try_from(workload.cache_tokens()).is_ok(),
                "its cache cannot hold so many tokens"
            );
            memo.recall_or(workload, || {
                let said = printed_by(&mut arm.dry_load(&hollow, device, workload)?)?;
                let (settings, log) = (&arm.settings, Log::read(&said)?);
                DryLoad { gguf, build: &build, settings, device, workload, log }.trace()
            })
        }))
    }

    fn stride(&self) -> Option<usize> {
        Some(CACHE_STRIDE)
    }

    fn method(&self, trace: &Trace) -> String {
        let checked = match Device::of(trace) {
            Device::Cpu => "This is checked against real loads and measured sweeps",
            _ => "This was checked against buffers that others logged, and never on a GPU",
        };
        format!("its own load of the model, with nothing allocated. {checked}")
    }

    fn remedy(&self, symptom: &Symptom) -> Option<Remedy> {
        match symptom.place.starts_with("kq") && !self.settings.is_flash {
            true => Remedy::new("flash attention", self.spec.with("attention", "flash")),
            false => symptom.smaller_step(&self.spec, "step", DEFAULT_STEP),
        }
    }

    fn tiers(&self, subject: &Subject) -> Vec<Tier> {
        let mut tiers = vec![Tier::of_steps(self.spec.clone(), DEFAULT_STEP, None)];
        let device = subject.supposing.device.or(self.build.as_ref().map(|it| it.device));
        let layers = subject.gguf.as_ref().and_then(|it| it.setting("block_count"));
        if let Some(layers) = layers.filter(|&it| it > 0 && device == Some(Device::Cuda)) {
            let arms = (1..=layers).rev().map(|count| self.spec.with("gpu_layers", count));
            tiers.push(Tier { arms: arms.collect(), loss: None, is_slow: true });
        }
        tiers.extend(["q8_0", "q4_0"].map(|kv| {
            Tier::of_steps(self.spec.with("kv", kv), DEFAULT_STEP, Some(format!("a cache in {kv}")))
        }));
        tiers
    }

    fn command(
        &self,
        model: &str,
        _: &Subject,
        workload: Workload,
        trace: &Trace,
    ) -> Result<Vec<String>> {
        let source = if Path::new(model).exists() || model.starts_with('~') { "-m" } else { "-hf" };
        let mut command = vec![self.build()?.word(SERVER), source.into(), model.into()];
        // It would fetch and load the repository's vision model too.
        command.extend((source == "-hf").then(|| "--no-mmproj".into()));
        let (device, context) = (Device::of(trace), workload.cache_tokens().to_string());
        let flags = self.flags(device, &context, workload.concurrency)?;
        Ok([command, flags, self.bounding_flags(device == Device::Cpu)?].concat())
    }

    fn smaller_cache(&self) -> Option<Remedy> {
        let smaller =
            [("f16", "q8_0"), ("q8_0", "q4_0")].into_iter().find(|it| it.0 == self.settings.kv)?.1;
        Remedy::new("a quantized cache, which changes the outputs", self.spec.with("kv", smaller))
    }
}
