//! The layer loop, written once for every family and engine.

pub mod arm;
pub mod estimate;
pub mod routing;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::architecture::{Attention, Experts, Mamba, Mixer, Network};
use crate::checkpoint::encoding::Dtype;
use crate::engine::{Engine, ScanInput};
use arm::Scanner;

pub struct Model<E: Engine> {
    pub engine: E,
    network: Network<E::Matrix, E::Vector>,
}

/// The block during which the allocator reached its peak.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeakBlock {
    pub layer: usize,
    pub kind: String,
}

struct MambaCache<E: Engine> {
    conv: E::Tensor,
    state: E::Tensor,
}

/// One sequence going through a model. Each block's cache is made when it is first needed.
pub struct Session<'a, E: Engine> {
    model: &'a Model<E>,
    capacity: usize,
    mamba: Vec<Option<MambaCache<E>>>,
    keys: Vec<Option<E::Keys>>,
    peak_bytes: u64,
    pub peak_block: Option<PeakBlock>,
}

impl<E: Engine> Model<E> {
    pub fn load(engine: E, checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { network: Self::load_network(&engine, checkpoint)?, engine })
    }

    pub fn load_network(
        engine: &E,
        checkpoint: &Checkpoint,
    ) -> Result<Network<E::Matrix, E::Vector>> {
        checkpoint.tensors.try_map(&mut |matrix| engine.load_matrix(matrix), &mut |vector| {
            engine.load_vector(vector.read()?)
        })
    }

    /// `capacity` is the most tokens that the session will be fed.
    pub fn session(&self, capacity: usize) -> Session<'_, E> {
        let blocks = &self.network.blocks;
        Session {
            model: self,
            capacity,
            mamba: blocks.iter().map(|_| None).collect(),
            keys: blocks.iter().map(|_| None).collect(),
            peak_bytes: 0,
            peak_block: None,
        }
    }
}

impl<E: Engine> Session<'_, E> {
    /// Feeds `ids` in windows, stopping after `split` of them if asked to, and returns the last
    /// position's logits.
    pub fn feed(
        &mut self,
        ids: &[u32],
        split: Option<usize>,
        window: Option<usize>,
        scanner: &mut dyn Scanner<E>,
    ) -> Result<Vec<f32>> {
        let (Model { engine, network }, mut last) = (self.model, None);
        let (first, rest) = ids.split_at(split.unwrap_or(0));
        for window in
            [first, rest].into_iter().flat_map(|part| part.chunks(window.unwrap_or(usize::MAX)))
        {
            let row = engine.last_row(self.forward(window, scanner)?)?;
            engine.evaluate(&[&row])?;
            last = Some(row);
        }
        let last = last.ok_or_else(|| anyhow::anyhow!("the prompt is empty"))?;
        let x = engine.rms_norm(&last, &network.norm, network.scalars.norm_eps)?;
        let head = network.head.as_ref().unwrap_or(&network.embedding);
        let mut logits = engine.to_host(&engine.linear(&x, head)?)?;
        logits.iter_mut().for_each(|logit| *logit /= network.scalars.logit_divisor);
        Ok(logits)
    }

    fn forward(&mut self, ids: &[u32], scanner: &mut dyn Scanner<E>) -> Result<E::Tensor> {
        let Model { engine, network } = self.model;
        let scalars = network.scalars;
        let mut residual =
            engine.embed(&network.embedding, ids, scalars.embedding, scalars.residual_in_f32)?;
        for (index, block) in network.blocks.iter().enumerate() {
            let x = engine.rms_norm(&residual, &block.norm, scalars.norm_eps)?;
            let y = match &block.mixer {
                Mixer::Mamba(mamba) => self.mamba(index, mamba, x, ids.len(), scanner)?,
                Mixer::Attention(attention) => self.attention(index, attention, x)?,
                Mixer::Mlp(mlp) => engine.mlp(&{ x }, mlp)?,
                Mixer::Experts(experts) => self.experts(experts, x)?,
            };
            residual = engine.add(residual, y, scalars.residual)?;
            // A lazy engine would otherwise build the whole model's graph before running any.
            engine.evaluate(&[&residual])?;
            let peak_bytes = engine.allocator()?.peak_bytes;
            if peak_bytes > self.peak_bytes {
                self.peak_bytes = peak_bytes;
                self.peak_block =
                    Some(PeakBlock { layer: block.layer, kind: block.mixer.kind().into() });
            }
        }
        Ok(residual)
    }

    fn mamba(
        &mut self,
        index: usize,
        mamba: &Mamba<E::Matrix, E::Vector>,
        x: E::Tensor,
        tokens: usize,
        scanner: &mut dyn Scanner<E>,
    ) -> Result<E::Tensor> {
        let (Model { engine, network }, shape) = (self.model, mamba.shape);
        let zeros = |rows, cols| engine.tensor(vec![0.0; rows * cols], cols, Dtype::F32);
        let cache = match &mut self.mamba[index] {
            Some(cache) => cache,
            empty => empty.insert(MambaCache {
                conv: zeros(mamba.kernel - 1, shape.channels())?,
                state: zeros(shape.heads * shape.state_size, shape.head_size)?,
            }),
        };
        let xbc = engine.linear(&x, &mamba.xbc)?;
        let xbc = engine.conv(xbc, &mut cache.conv, &mamba.conv, mamba.conv_bias.as_ref())?;
        let dt = engine.linear(&x, &mamba.dt)?;
        engine.evaluate(&[&cache.conv, &xbc, &dt])?;
        let Mamba { dt_bias, a_log, d, .. } = mamba;
        let input = ScanInput { shape, batch: 1, tokens, xbc, dt, dt_bias, a_log, d };
        let y = scanner.scan(engine, input, &mut cache.state)?;
        engine.evaluate(&[&y, &cache.state])?;
        // The gate is projected only now, so that it is not held during the scan.
        let z = engine.linear(&{ x }, &mamba.z)?;
        let y = engine.gated_norm(y, z, &mamba.norm, shape.groups, network.scalars.norm_eps)?;
        engine.linear(&y, &mamba.out)
    }

    fn attention(
        &mut self,
        index: usize,
        attention: &Attention<E::Matrix>,
        x: E::Tensor,
    ) -> Result<E::Tensor> {
        let engine = &self.model.engine;
        let keys = match &mut self.keys[index] {
            Some(keys) => keys,
            empty => empty.insert(engine.new_keys(attention.shape, self.capacity)?),
        };
        let [q, k, v] =
            [&attention.q, &attention.k, &attention.v].map(|weight| engine.linear(&x, weight));
        drop(x);
        engine.linear(&engine.attend(q?, k?, v?, keys)?, &attention.out)
    }

    fn experts(&self, experts: &Experts<E::Matrix, E::Vector>, x: E::Tensor) -> Result<E::Tensor> {
        let engine = &self.model.engine;
        let bias = experts.router_bias.as_ref().map(|bias| engine.widen(bias)).transpose()?;
        let routes = routing::route(
            experts.routing,
            &engine.linear_to_host(&x, &experts.router)?,
            bias.as_deref(),
        );
        let routed = match &experts.latent {
            Some((into, back)) => {
                let routed = engine.experts(&engine.linear(&x, into)?, &experts.routed, &routes)?;
                engine.linear(&routed, back)?
            }
            None => engine.experts(&x, &experts.routed, &routes)?,
        };
        engine.evaluate(&[&routed])?;
        match &experts.shared {
            Some(shared) => engine.add(routed, engine.mlp(&x, shared)?, 1.0),
            None => Ok(routed),
        }
    }
}
