//! The settings of llama.cpp that `fit` tries, and its command.

use anyhow::Result;

use super::DEFAULT_STEP;
use super::build::SERVER;
use super::located::Located;
use crate::archive::trace::Trace;
use crate::engines::Advise;
use crate::engines::subject::Subject;
use crate::engines::tier::Tier;
use crate::model::ModelRef;
use crate::model::reference::Kind;
use crate::trace::{Device, Workload};

impl Advise for Located {
    fn tiers(&self, subject: &Subject, _: Workload) -> Vec<Tier> {
        let (spec, device) =
            (&self.options.spec, subject.overrides.device.unwrap_or(self.build.device));
        let mut tiers = vec![Tier::of_steps(spec.clone(), DEFAULT_STEP, None)];
        let layers = subject.gguf.as_ref().and_then(|it| it.setting("block_count"));
        if let Some(layers) = layers.filter(|&it| it > 0 && device == Device::Cuda) {
            let arms = (1..=layers).rev().map(|count| spec.with("gpu_layers", count));
            tiers.push(Tier { arms: arms.collect(), loss: None, is_slow: true });
        }
        tiers.extend(["q8_0", "q4_0"].map(|kv| {
            Tier::of_steps(spec.with("kv", kv), DEFAULT_STEP, Some(format!("a cache in {kv}")))
        }));
        tiers
    }

    fn command(
        &self,
        model: &ModelRef,
        _: &Subject,
        workload: Workload,
        trace: &Trace,
    ) -> Result<Vec<String>> {
        let source = match &model.kind {
            // It would fetch and load the repository's vision model too.
            Kind::HubGguf(..) => vec!["-hf".into(), model.name.clone(), "--no-mmproj".into()],
            _ => vec!["-m".into(), model.name.clone()],
        };
        let (device, context) = (trace.device(), workload.cache_tokens().to_string());
        let flags = self.flags(device, &context, workload.concurrency);
        Ok([
            vec![self.build.word(SERVER)],
            source,
            flags,
            self.bounding_flags(device == Device::Cpu),
        ]
        .concat())
    }
}
