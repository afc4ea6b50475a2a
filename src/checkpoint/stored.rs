//! Where each weight lies on disk. Engines read through these into their own memory.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::architecture::{EXPERT, MatrixSpec, Place, Role, VectorSpec};
use super::encoding::{CONVERT, Dtype, Encoding, Quantization};
use super::shards::{Entry, Shard, Shards};

pub struct Extent {
    shard: Arc<Shard>,
    offset: u64,
}

impl Extent {
    /// Fills `into`, starting `skip` bytes in.
    pub fn read(&self, skip: usize, into: &mut [u8]) -> Result<()> {
        let read = self.shard.file.read_exact_at(into, self.offset + skip as u64);
        read.with_context(|| format!("cannot read {}", self.shard.path.display()))
    }
}

pub struct StoredMatrix {
    pub rows: usize,
    pub cols: usize,
    pub encoding: Encoding,
    /// For each expert (or the one matrix), the rows of each of `encoding.planes()`.
    pub extents: Vec<Vec<Extent>>,
}

pub struct StoredVector {
    pub dtype: Dtype,
    len: usize,
    extent: Extent,
}

/// A short list of floats in its stored precision.
#[derive(Clone)]
pub struct Floats {
    pub dtype: Dtype,
    pub bytes: Vec<u8>,
}

impl Floats {
    pub fn new(dtype: Dtype, values: impl IntoIterator<Item = f32>) -> Self {
        Self { dtype, bytes: dtype.encode(values) }
    }

    pub fn widen(&self) -> Vec<f32> {
        self.dtype.decode(&self.bytes)
    }
}

impl Place {
    pub fn module_of(&self, expert: usize) -> String {
        self.module.replace(EXPERT, &expert.to_string())
    }

    /// The number of experts in each tensor, where they are stacked.
    pub fn stacked(&self, spec: &MatrixSpec) -> Option<usize> {
        spec.experts.filter(|_| !self.module.contains(EXPERT))
    }
}

impl StoredMatrix {
    pub(super) fn locate(
        spec: &MatrixSpec,
        shards: &Shards,
        quantization: &Quantization,
    ) -> Result<Self> {
        let present = |place: &&Place| shards.has(&format!("{}.weight", place.module_of(0)));
        let place = spec.places.iter().find(present).unwrap_or(&spec.places[0]);
        let encoding = stored_encoding(&place.module_of(0), spec.cols, shards, quantization)?;
        let stacked = place.stacked(spec);
        let extents = (0..spec.experts.unwrap_or(1)).map(|expert| {
            let first_row = stacked.map_or(0, |_| expert * place.stored_rows) + place.first_row;
            let planes = encoding.planes(spec.cols).into_iter().map(|plane| {
                let name = format!("{}.{}", place.module_of(expert), plane.suffix);
                let entry = shards.take(&name)?;
                let shape: Vec<_> =
                    stacked.into_iter().chain([place.stored_rows, plane.cols]).collect();
                check_shape(&name, entry, &[shape])?;
                let (path, found) = (entry.shard.path.display(), entry.dtype);
                ensure!(found == plane.dtype, "{path}: `{name}` is {found}, not {}", plane.dtype);
                let offset = entry.offset + (first_row * plane.row_bytes()) as u64;
                Ok(Extent { shard: entry.shard.clone(), offset })
            });
            planes.collect()
        });
        let (rows, cols) = (spec.rows, spec.cols);
        Ok(Self { rows, cols, encoding, extents: extents.collect::<Result<_>>()? })
    }
}

impl StoredVector {
    pub(super) fn locate(spec: &VectorSpec, shards: &Shards) -> Result<Self> {
        let entry = shards.take(&spec.name)?;
        let shapes = match spec.role {
            // transformers' and MLX's, which are the same bytes.
            Role::Conv { kernel } => {
                vec![vec![spec.len / kernel, 1, kernel], vec![spec.len / kernel, kernel, 1]]
            }
            _ => vec![vec![spec.len]],
        };
        check_shape(&spec.name, entry, &shapes)?;
        let extent = Extent { shard: entry.shard.clone(), offset: entry.offset };
        Ok(Self { dtype: float_type(&spec.name, entry)?, len: spec.len, extent })
    }

    pub fn read(&self) -> Result<Floats> {
        let mut bytes = vec![0; self.len * self.dtype.bytes()];
        self.extent.read(0, &mut bytes)?;
        Ok(Floats { dtype: self.dtype, bytes })
    }
}

fn stored_encoding(
    module: &str,
    cols: usize,
    shards: &Shards,
    quantization: &Quantization,
) -> Result<Encoding> {
    let (weight, scales) = (format!("{module}.weight"), format!("{module}.scales"));
    if !shards.has(&scales) {
        return Ok(Encoding::Dense(float_type(&weight, shards.take(&weight)?)?));
    }
    let entry = shards.take(&scales)?;
    let dtype = Dtype::of_stored(entry.dtype).unwrap_or(Dtype::Bf16);
    quantization.scheme(module).and_then(|scheme| scheme.encoding(cols, dtype)).with_context(|| {
        format!(
            "{}: `{module}` is quantized, but `quantization` in config.json does not describe it",
            entry.shard.path.display()
        )
    })
}

fn float_type(name: &str, entry: &Entry) -> Result<Dtype> {
    let Some(dtype) = Dtype::of_stored(entry.dtype) else {
        bail!(
            "{}: `{name}` is {}; FP8, NVFP4 and integer weights without MLX's scales are not supported. {CONVERT}",
            entry.shard.path.display(),
            entry.dtype
        );
    };
    Ok(dtype)
}

fn check_shape(name: &str, entry: &Entry, shapes: &[Vec<usize>]) -> Result<()> {
    ensure!(
        shapes.contains(&entry.shape),
        "{}: `{name}` has the shape {:?}, but config.json implies {:?}: check that they belong together",
        entry.shard.path.display(),
        entry.shape,
        shapes[0]
    );
    Ok(())
}
