//! A model as its config describes it.

use anyhow::{Result, ensure};

use super::config::Config;
use super::encoding::{Dtype, Encoding, Quantization};
use super::families;
use super::network::{Mixer, Network};
use super::spec::{Layout, MatrixSpec, Role, VectorSpec};
use crate::util::{limits, units};

pub struct Architecture {
    pub family: &'static str,
    pub network: Network<MatrixSpec, VectorSpec>,
    /// The tokens in a chunk of its scan. `None` in a model that has no scan.
    pub chunk_size: Option<usize>,
    pub context: Option<usize>,
    pub dtype: Dtype,
    pub quantization: Quantization,
    pub synthetic: bool,
}

impl Architecture {
    /// Without the weights at hand, a quantized model is taken to be mlx-lm's conversion.
    pub fn read(config: &Config) -> Result<Self> {
        let quantization = config.explain(|| Quantization::read(&config.text_model()))?;
        Self::read_as(config, quantization.layout())
    }

    pub fn read_as(config: &Config, layout: Layout) -> Result<Self> {
        let config = config.text_model();
        config.explain(|| {
            let (family, described) = families::read(&config, layout)?;
            let has_scan = described.network.mixers().any(|mixer| mixer.scan_heads().is_some());
            let architecture = Self {
                family,
                network: described.network,
                chunk_size: described.chunk_size.filter(|_| has_scan),
                context: config.context()?,
                dtype: Dtype::of_config(&config)?,
                quantization: Quantization::read(&config)?,
                synthetic: config.is_synthetic(),
            };
            let most = limits::PARAMETERS;
            ensure!(architecture.parameters() <= most, "more parameters than the limit of {most}");
            Ok(architecture)
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.network.embedding.rows
    }

    pub fn layers(&self) -> usize {
        self.network.sublayers.last().map_or(0, |last| last.layer + 1)
    }

    pub fn scans(&self) -> impl Iterator<Item = &Mixer<MatrixSpec, VectorSpec>> {
        self.network.mixers().filter(|mixer| mixer.scan_heads().is_some())
    }

    pub fn parameters(&self) -> u128 {
        let (matrices, vectors) = self.network.tensors();
        let trained = vectors.iter().filter(|vector| vector.role != Role::RouterBias);
        let in_vectors: u128 = trained.map(|vector| vector.len as u128).sum();
        in_vectors + matrices.iter().map(|matrix| matrix.values()).sum::<u128>()
    }

    pub fn encoding(&self, spec: &MatrixSpec) -> Encoding {
        self.quantization.encoding(spec, self.dtype)
    }

    /// The bytes of the weights as the config describes them.
    pub fn weights_bytes(&self) -> u128 {
        let (matrices, vectors) = self.network.tensors();
        let mut bytes = 0;
        for matrix in matrices {
            let rows = matrix.values() / matrix.cols as u128;
            bytes += rows * self.encoding(matrix).row_bytes(matrix.cols) as u128;
        }
        for vector in vectors {
            bytes += (vector.len * vector.dtype(self.dtype).bytes()) as u128;
        }
        bytes
    }

    pub fn check_length(&self, tokens: usize) -> Result<()> {
        check_length(tokens, self.context)
    }
}

pub fn check_length(tokens: usize, context: Option<usize>) -> Result<()> {
    let context = context.unwrap_or(limits::TOKENS);
    ensure!(
        tokens <= context,
        "a prompt of {} is past the context of {} that config.json gives: use a shorter prompt",
        units::tokens(tokens),
        units::count(context)
    );
    Ok(())
}
