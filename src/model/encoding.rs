//! How numbers are stored: float types and MLX's quantized formats.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};

use super::config::{Config, QUANTIZATION};
use super::spec::{Layout, MatrixSpec, Precision};

pub use crate::archive::builtin::Dtype;

impl Dtype {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The gap between 1 and the next number.
    pub fn epsilon(self) -> f32 {
        match self {
            Self::F32 => f32::EPSILON,
            Self::F16 => f16::EPSILON.to_f32(),
            Self::Bf16 => bf16::EPSILON.to_f32(),
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let halves = bytes.as_chunks().0.iter();
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
            Self::F16 => halves.map(|&b| f16::from_le_bytes(b).to_f32()).collect(),
            Self::Bf16 => halves.map(|&b| bf16::from_le_bytes(b).to_f32()).collect(),
        }
    }

    pub fn encode(self, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
        let values = values.into_iter();
        match self {
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Self::F16 => values.flat_map(|v| f16::from_f32(v).to_le_bytes()).collect(),
            Self::Bf16 => values.flat_map(|v| bf16::from_f32(v).to_le_bytes()).collect(),
        }
    }

    pub fn stored_as(self) -> safetensors::Dtype {
        match self {
            Self::F32 => safetensors::Dtype::F32,
            Self::F16 => safetensors::Dtype::F16,
            Self::Bf16 => safetensors::Dtype::BF16,
        }
    }

    pub fn of_stored(stored: safetensors::Dtype) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16].into_iter().find(|it| it.stored_as() == stored)
    }

    pub fn of_config(config: &Config) -> Result<Self> {
        Ok(
            match config
                .text(&["dtype", "torch_dtype"])?
                .map(|name| name.trim_start_matches("torch."))
            {
                None | Some("float32") => Self::F32,
                Some("float16") => Self::F16,
                Some("bfloat16") => Self::Bf16,
                Some(other) => bail!("the dtype `{other}` is not supported. {CONVERT}"),
            },
        )
    }
}

pub const CONVERT: &str = "Use the model's bf16 release, or quantize that with `mlx_lm.convert -q`";

/// The error for a stored tensor whose type shows that the config's sizes do not hold.
#[derive(Debug, thiserror::Error)]
#[error("{0}; FP8, NVFP4 and integer weights without MLX's scales are not supported. {CONVERT}")]
pub struct ForeignFormat(pub String);

pub const BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
pub const MXFP4_GROUP: usize = 32;

/// Codes are packed along each row as one little-endian stream of bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Dense(Dtype),
    /// value = scale · code + bias, with a scale and a bias for each group.
    Affine {
        bits: usize,
        group: usize,
        scales: Dtype,
    },
    /// E2M1 codes with a power-of-two scale for each group.
    Mxfp4,
}

/// One of the tensors that make up a matrix.
pub struct Plane {
    pub suffix: &'static str,
    pub dtype: safetensors::Dtype,
    pub cols: usize,
}

impl Plane {
    pub fn row_bytes(&self) -> usize {
        self.cols * self.dtype.bitsize() / 8
    }
}

impl Encoding {
    pub fn planes(self, cols: usize) -> Vec<Plane> {
        use safetensors::Dtype::{U8, U32};
        let plane = |suffix, dtype, cols| Plane { suffix, dtype, cols };
        match self {
            Self::Dense(dtype) => vec![plane("weight", dtype.stored_as(), cols)],
            Self::Affine { bits, group, scales } => vec![
                plane("weight", U32, cols * bits / 32),
                plane("scales", scales.stored_as(), cols / group),
                plane("biases", scales.stored_as(), cols / group),
            ],
            Self::Mxfp4 => {
                vec![plane("weight", U32, cols / 8), plane("scales", U8, cols / MXFP4_GROUP)]
            }
        }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        self.planes(cols).iter().map(Plane::row_bytes).sum()
    }

    pub fn float(self) -> Option<Dtype> {
        match self {
            Self::Dense(dtype) | Self::Affine { scales: dtype, .. } => Some(dtype),
            Self::Mxfp4 => None,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Scheme {
    Affine { bits: usize, group: usize },
    Mxfp4,
}

impl Scheme {
    fn read(config: &Config) -> Result<Self> {
        match config.text(&["mode"])?.unwrap_or("affine") {
            "affine" => {
                let (bits, group) =
                    (config.size_or(&["bits"], 4)?, config.size_or(&["group_size"], 64)?);
                ensure!(BITS.contains(&bits), "`bits` is {bits}, but must be one of {BITS:?}");
                ensure!(
                    [32, 64, 128].contains(&group),
                    "`group_size` is {group}, but must be 32, 64 or 128"
                );
                Ok(Self::Affine { bits, group })
            }
            "mxfp4" => Ok(Self::Mxfp4),
            other => bail!("the quantization mode `{other}` is not supported. {CONVERT}"),
        }
    }

    /// `None` where the group size does not divide `cols`.
    pub fn encoding(self, cols: usize, scales: Dtype) -> Option<Encoding> {
        let (group, encoding) = match self {
            Self::Affine { bits, group } => (group, Encoding::Affine { bits, group, scales }),
            Self::Mxfp4 => (MXFP4_GROUP, Encoding::Mxfp4),
        };
        cols.is_multiple_of(group).then_some(encoding)
    }
}

/// The config's `quantization`: a default, and overrides by module.
#[derive(Default)]
pub struct Quantization {
    pub default: Option<Scheme>,
    overrides: HashMap<String, Option<Scheme>>,
}

impl Quantization {
    pub fn read(config: &Config) -> Result<Self> {
        let Some(key) = QUANTIZATION.into_iter().find(|key| config.get(key).is_some()) else {
            return Ok(Self::default());
        };
        let section = config.section(key);
        let foreign = section.text(&["quant_algo", "format", "quant_method"])?;
        if foreign.is_some() || section.get("bits").is_none() {
            let name = foreign.unwrap_or("of this kind");
            bail!(
                "`{key}`: quantization {name} is not supported (only MLX's affine and mxfp4 are; FP8 and NVFP4 are not). {CONVERT}"
            );
        }
        let mut overrides = HashMap::new();
        for (module, value) in &section.values {
            if value.is_object() {
                overrides.insert(unnested(module), Some(Scheme::read(&section.section(module))?));
            } else if value.as_bool() == Some(false) {
                overrides.insert(unnested(module), None);
            }
        }
        Ok(Self { default: Some(Scheme::read(&section)?), overrides })
    }

    pub fn scheme(&self, module: &str) -> Option<Scheme> {
        self.overrides.get(&unnested(module)).copied().unwrap_or(self.default)
    }

    /// Only mlx-lm writes the quantized formats that are supported.
    pub fn layout(&self) -> Layout {
        if self.default.is_some() { Layout::Mlx } else { Layout::Transformers }
    }

    /// How mlx-lm would store `spec`.
    pub fn encoding(&self, spec: &MatrixSpec, dtype: Dtype) -> Encoding {
        self.scheme(&spec.place(Layout::Mlx).module)
            .filter(|_| spec.precision != Precision::Unchanged)
            .and_then(|scheme| scheme.encoding(spec.cols, dtype))
            .unwrap_or(Encoding::Dense(dtype))
    }
}

/// A module's name as a text-only checkpoint has it.
fn unnested(module: &str) -> String {
    module.replacen("language_model.", "", 1)
}

/// The files in which other quantizers describe weights that `config.json` still calls floats.
pub const QUANTIZER_FILES: [&str; 3] =
    ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];

pub fn refuse_foreign_quantization(folder: &Path) -> Result<()> {
    for path in QUANTIZER_FILES.map(|name| folder.join(name)).iter().filter(|path| path.is_file()) {
        let config = Config::read(path)?;
        let section = config.section("quantization");
        let keys = ["quant_algo", "quant_method", "format", "version"];
        // ModelOpt writes a null algorithm where it quantized only the KV cache.
        if section.values.get("quant_algo").is_some_and(|algorithm| algorithm.is_null()) {
            continue;
        }
        let name = config.explain(|| Ok(section.text(&keys)?.or(config.text(&keys)?)))?;
        bail!(
            "{}: quantization {} is not supported (only MLX's affine and mxfp4 are). {CONVERT}",
            path.display(),
            name.unwrap_or("by GPTQ, AWQ or the like")
        );
    }
    Ok(())
}
