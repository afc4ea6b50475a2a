//! The settings of mlx-lm that `fit` tries, and its command.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{DEFAULT_STEP, MlxLm};
use crate::archive::trace::{Purpose, Trace};
use crate::engines::Advise;
use crate::engines::python::{Library, Located, flag, words};
use crate::engines::subject::Subject;
use crate::engines::tier::Tier;
use crate::model::ModelRef;
use crate::trace::Workload;
use crate::util::files;

impl Advise for Located<MlxLm> {
    fn tiers(&self, _: &Subject, workload: Workload) -> Vec<Tier> {
        let spec = &self.arm.spec;
        let mut tiers = vec![Tier::of_steps(spec.clone(), DEFAULT_STEP, None)];
        // Only `mlx_lm.generate` runs a quantized cache as it is traced.
        if (workload.cached, workload.concurrency) == (0, 1) {
            tiers.extend([8, 4].map(|bits| {
                let loss = format!("a cache in {bits} bits");
                Tier::of_steps(spec.with("kv_bits", bits), DEFAULT_STEP, Some(loss))
            }));
        }
        tiers
    }

    fn command(
        &self,
        model: &ModelRef,
        subject: &Subject,
        workload: Workload,
        trace: &Trace,
    ) -> Result<Vec<String>> {
        let Workload { generate, cached, concurrency, .. } = workload;
        let caches = trace.bytes_for(Purpose::KvCache) + trace.bytes_for(Purpose::RecurrentState);
        let mut flags = vec![flag("--model", Some(model))];
        let module = match (cached, concurrency) {
            (0, 1) => {
                flags.push(flag("--prompt", Some("-")));
                "generate"
            }
            (_, 1) => "chat",
            _ => {
                // The server would keep the caches of ten more requests.
                flags.extend([
                    flag("--decode-concurrency", Some(concurrency)),
                    flag("--prompt-cache-size", (cached == 0).then_some(0)),
                    flag("--prompt-cache-bytes", (cached > 0).then_some(caches)),
                ]);
                "server"
            }
        };
        flags.extend([
            flag("--max-tokens", Some(generate)),
            flag("--prefill-step-size", self.arm.library.step),
            flag("--kv-bits", self.arm.library.kv_bits),
        ]);
        let mut command = vec![self.program(module, subject)];
        command.extend(words(flags));
        command.extend(self.arm.trusts_remote_code.then(|| "--trust-remote-code".into()));
        self.check_flags(module, &command)?;
        Ok(command)
    }
}

impl Located<MlxLm> {
    /// On this host, it is the program of the environment that was traced.
    fn program(&self, module: &str, subject: &Subject) -> String {
        let name = format!("mlx_lm.{module}");
        match which::which(&self.interpreter).map(|it| it.with_file_name(&name)) {
            Ok(path)
                if !subject.overrides.is_a_machine
                    && path.exists()
                    && which::which(&name).as_ref() != Ok(&path) =>
            {
                path.display().to_string()
            }
            _ => name,
        }
    }

    /// Refuses a flag that the program's source does not declare.
    fn check_flags(&self, module: &str, command: &[String]) -> Result<()> {
        let folder = &self.copy.folder;
        let source = files::read_text(&Path::new(folder).join(format!("{module}.py")))?;
        for flag in command.iter().filter(|word| word.starts_with("--")) {
            ensure!(
                source.contains(&format!("\"{flag}\"")),
                "mlx_lm.{module} in {folder} has no flag {flag}: upgrade mlx-lm, or add --engines mlx-lm:version={}",
                MlxLm::DISTRIBUTION.packages[1].tested[0]
            );
        }
        Ok(())
    }
}
