//! An arm that is a Python library, run by a script that the binary carries.

mod dry_process;
pub mod environment;
pub mod harness;
mod interpreter;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::memo::{Known, Memo};
use super::own::TRACED_RUN;
use super::remedy::{Remedy, Symptom};
use super::spec::Spec;
use super::subject::{Subject, Supposing};
use super::tier::Tier;
use super::{Arm, Place, Shared, Variables};
use crate::archive::manifest::{ArmFacts, LibraryCopy};
use crate::archive::plan::{ArmPlan, Runner};
use crate::archive::trace::Trace;
use crate::model::source::Need;
use crate::trace::{DryRuns, Workload};
use crate::util::spelling::position;
use crate::util::{files, units};
use dry_process::DryProcess;
pub use dry_process::Traced;
pub use harness::path_with_hooks;
use interpreter::Request;

/// An option's key, and what checks its value and writes it as the script's flag takes it.
type Setting = (&'static str, fn(&str) -> Result<String>);

/// Those of every library.
const COMMON_OPTIONS: [Setting; 3] = [
    ("logits", |text| one_of(text, "a choice of logits", &["all", "last"])),
    ("dtype", |text| one_of(text, "a dtype", &["f32", "f16", "bf16"])),
    ("trust_remote_code", |text| one_of(text, "a truth value", &["false", "true"])),
];

/// All that tells one library's arm from another's.
pub struct Library {
    pub script: &'static str,
    /// The library of arrays on which it computes, and its own.
    pub packages: [Package; 2],
    /// About how large an environment with both is.
    pub installed_bytes: u64,
    /// One that is left out is the library's own default.
    pub options: &'static [Setting],
    /// The tokens that it prefills at a time where no `step` is given, unless that is all of them.
    pub default_step: Option<usize>,
    pub traces_real_runs: bool,
    /// What the script must print for its own options.
    pub markers: fn(&Spec) -> Vec<String>,
    /// Refuses what the library cannot do.
    pub check: fn(&Spec, Workload) -> Result<()>,
    pub dry_flags: fn(&Spec, Supposing) -> Result<Vec<String>>,
    /// How a trace was made, what that was checked against, and what it leaves out.
    pub method: fn(&Trace) -> [&'static str; 3],
    pub remedy: fn(&Spec, &Symptom) -> Option<Remedy>,
    pub tiers: fn(&Spec, Workload) -> Vec<Tier>,
    /// One of its own programs, with its flags for a model of this name.
    pub command: fn(&Spec, &str, Workload, &Trace) -> Vec<String>,
}

pub struct Package {
    pub name: &'static str,
    /// Its name with any extra that this host needs.
    pub requirement: &'static str,
    /// The arm's option that asks for a version of it.
    pub option: &'static str,
    /// The versions that `scripts/check-engines` runs. The first is installed where none is asked for.
    pub tested: &'static [&'static str],
}

struct PythonArm {
    library: &'static Library,
    spec: Spec,
    /// The script's options, with the values that it takes.
    settings: Spec,
    shared: Shared,
    /// These three are known once its engine has been found.
    interpreter: String,
    is_untested: bool,
    /// Absent in a sweep.
    remembered_for: Option<LibraryCopy>,
    remarks: Vec<String>,
}

fn as_version(text: &str) -> Result<String> {
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || it == '.');
    ensure!(
        is_plain && text.starts_with(|it: char| it.is_ascii_digit()),
        "`{text}` is not a version: write it like 0.31.3"
    );
    Ok(text.into())
}

pub fn as_tokens(text: &str) -> Result<String> {
    Ok(units::parse_tokens(text)?.to_string())
}

pub fn one_of(text: &str, what: &str, names: &[&str]) -> Result<String> {
    Ok(names[position(text, what, names)?].into())
}

pub fn read(library: &'static Library, spec: &Spec, shared: &Shared) -> Result<Box<dyn Arm>> {
    let options = || library.options.iter().chain(&COMMON_OPTIONS);
    let of_versions = library.packages.each_ref().map(|package| package.option);
    let keys = options().map(|(key, _)| *key).chain(of_versions).chain(["python"]);
    spec.takes_only(&keys.collect::<Vec<_>>())?;
    for key in of_versions {
        spec.get(key, as_version)?;
    }
    let mut settings = Spec { name: spec.name.clone(), options: Vec::new() };
    for (key, parse) in options() {
        settings = settings.or(key, spec.get(key, parse)?);
    }
    (library.check)(&settings, shared.load.workload(0, 0))?;
    let tuning = shared.tuning;
    let ignored =
        [("--chunk-size", tuning.chunk_size.is_some()), ("--window", tuning.window.is_some())];
    let remarks = ignored.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| {
        let keys = library.options.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(", ");
        format!("{flag} does nothing, since only the built-in arms take it: give it an option of its own ({keys})")
    });
    Ok(Box::new(PythonArm {
        library,
        spec: spec.clone(),
        settings: settings.or("dtype", tuning.dtype.map(|dtype| dtype.name())),
        shared: shared.clone(),
        interpreter: String::new(),
        is_untested: false,
        remembered_for: None,
        remarks: remarks.collect(),
    }))
}

impl PythonArm {
    /// The script in `harness`, the model and the options.
    fn arguments(&self, harness: &Path, model: &Path) -> Vec<String> {
        let script = harness.join(self.library.script).display().to_string();
        let mut words = vec![script, "--model".into(), model.display().to_string()];
        for (key, value) in &self.settings.options {
            words.extend([format!("--{}", key.replace('_', "-")), value.clone()]);
        }
        words
    }

    /// Refuses a flag that the source of the program, named `package.module`, does not declare.
    fn check_flags(&self, program: &str, words: &[String]) -> Result<()> {
        let copy = self.remembered_for.as_ref().context("its engine has not been looked for")?;
        let module = program.rsplit('.').next().unwrap_or_default();
        let source = files::read_text(&Path::new(&copy.folder).join(format!("{module}.py")))?;
        let Package { name, option, tested, .. } = &self.library.packages[1];
        for flag in words.iter().filter(|word| word.starts_with("--")) {
            ensure!(
                source.contains(&format!("\"{flag}\"")),
                "{program} in {} has no flag {flag}: upgrade {name}, or add --engines {name}:{option}={}",
                copy.folder,
                tested[0]
            );
        }
        Ok(())
    }
}

impl Arm for PythonArm {
    fn spec(&self) -> Option<&Spec> {
        Some(&self.spec)
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Weights)
    }

    fn find_engine(&mut self, place: &Place, will_run: bool) -> Result<ArmFacts> {
        let [arrays, own] = self.library.packages.each_ref().map(|it| self.spec.text(it.option));
        let request = Request {
            library: self.library,
            // A dry run takes only the rules of MLX's kernels from its version.
            versions: [arrays.filter(|_| will_run || self.spec.text("mlx").is_none()), own],
            own: self.spec.text("python"),
            shared: self.shared.python.as_deref(),
            needs_cuda: will_run
                && self.settings.text("device").is_some_and(|it| it.starts_with("cuda")),
            may_install: !self.shared.no_install,
        };
        static CHOSEN: Known<(String, ArmFacts)> = Known::new();
        let question = (&self.spec.name, request.versions, request.own, request.shared, place);
        let (interpreter, facts) = match will_run {
            true => request.choose(place)?,
            false => CHOSEN.recall_or(format!("{question:?}"), || request.choose(place))?,
        };
        let untested: Vec<_> = facts
            .library
            .iter()
            .flat_map(|copy| interpreter::untested(self.library, copy))
            .collect();
        (self.interpreter, self.is_untested) = (interpreter, !untested.is_empty());
        self.remembered_for = facts.library.clone().filter(|_| !will_run);
        Ok(ArmFacts { remarks: [self.remarks.clone(), untested].concat(), ..facts })
    }

    fn fill_plan(&self, plan: &mut ArmPlan, subject: &Subject) -> Result<()> {
        subject.refuse_gguf()?;
        let mut command = vec![self.interpreter.clone()];
        command.extend(self.arguments(Path::new("{harness}"), Path::new("{model}")));
        command.extend(
            "--token-ids {token_ids} --generate {generate} --split {split}"
                .split(' ')
                .map(Into::into),
        );
        let Workload { cached, concurrency, .. } = self.shared.load.workload(0, 0);
        if cached > 0 {
            command.extend(["--cached".into(), cached.to_string()]);
            plan.require.push(format!("the cache held {cached} tokens"));
        }
        if concurrency > 1 {
            command.extend(["--concurrency".into(), concurrency.to_string()]);
            plan.require.push(r"a batch of \d+ ran".into());
        }
        plan.runner = Runner::Command(command);
        plan.require.push(format!(r"{} \S+ prefilled", self.spec.name));
        plan.require.extend((self.library.markers)(&self.settings));
        plan.require.extend(self.settings.text("logits").map(|logits| match logits {
            "all" => "the head ran on every position".into(),
            _ => "the head ran on the last position".into(),
        }));
        Ok(())
    }

    fn dry_runs<'a>(&self, subject: &'a Subject, place: &Place) -> Result<DryRuns<'a>> {
        subject.refuse_gguf()?;
        let mut command = interpreter::command(&self.interpreter, place)?;
        command.args(self.arguments(&harness::folder()?, &subject.folder)).arg("--dry");
        let chip = subject.supposing.chip.unwrap_or_default();
        command
            .args(["--chip", &chip.0])
            .args((self.library.dry_flags)(&self.spec, subject.supposing)?);
        let words: Vec<_> = command.get_args().filter(|word| *word != subject.folder).collect();
        let mut memo = match &self.remembered_for {
            Some(copy) => Memo::lasting(&command, (words, copy, subject.description()?))?,
            None => Memo::default(),
        };
        let (untested, mut process) = (self.is_untested, None);
        Ok(Box::new(move |workload| {
            memo.recall_or(workload, || {
                let started = match &mut process {
                    Some(started) => started,
                    None => process.insert(DryProcess::start(&mut command)?),
                };
                Ok(Trace { untested, ..started.answer(workload, chip)? })
            })
        }))
    }

    fn stride(&self) -> Option<usize> {
        self.settings.text("step").and_then(|it| it.parse().ok()).or(self.library.default_step)
    }

    fn tracing_variables(&self, _: &Variables) -> Result<Option<Variables>> {
        Ok(self.library.traces_real_runs.then(Variables::new))
    }

    fn method(&self, trace: &Trace) -> String {
        match ((self.library.method)(trace), trace.dry, trace.untested) {
            (_, false, _) => TRACED_RUN.into(),
            ([how, _, omits], _, true) => format!("{how}. These versions were not tested. {omits}"),
            (parts, ..) => parts.join(". "),
        }
    }

    fn tiers(&self, _: &Subject) -> Vec<Tier> {
        (self.library.tiers)(&self.spec, self.shared.load.workload(0, 0))
    }

    fn command(
        &self,
        model: &str,
        subject: &Subject,
        workload: Workload,
        trace: &Trace,
    ) -> Result<Vec<String>> {
        let mut command = (self.library.command)(&self.settings, model, workload, trace);
        if let [program, words @ ..] = &command[..] {
            self.check_flags(program, words)?;
        }
        // On this host, it is the program of the environment that was traced.
        for program in command.iter_mut().take(1).filter(|_| !subject.supposing.is_a_machine) {
            let beside = which::which(&self.interpreter).map(|it| it.with_file_name(&program));
            if let Some(path) =
                beside.ok().filter(|it| it.exists() && which::which(&program).as_ref() != Ok(it))
            {
                *program = path.display().to_string();
            }
        }
        Ok(command)
    }

    fn remedy(&self, symptom: &Symptom) -> Option<Remedy> {
        symptom.fewer_logits(&self.spec).or_else(|| (self.library.remedy)(&self.spec, symptom))
    }
}
