//! Walking every tensor of a `Network`.

use std::convert::Infallible;

use super::network::{Attention, Delta, Experts, Mamba, Mixer, Mlp, Network, Sublayer};

/// Turns the tensors of one network into those of another.
pub trait Convert<'a, M, V> {
    type Matrix;
    type Vector;
    type Error;

    fn matrix(&mut self, matrix: &'a M) -> Result<Self::Matrix, Self::Error>;
    fn vector(&mut self, vector: &'a V) -> Result<Self::Vector, Self::Error>;

    /// Told of each layer before its tensors, and of `None` before those outside any layer.
    fn enter(&mut self, _layer: Option<usize>) {}
}

/// Lists the tensors, and converts them to nothing.
struct Collector<'a, M, V> {
    matrices: Vec<&'a M>,
    vectors: Vec<&'a V>,
}

impl<'a, M, V> Convert<'a, M, V> for Collector<'a, M, V> {
    type Matrix = ();
    type Vector = ();
    type Error = Infallible;

    fn matrix(&mut self, matrix: &'a M) -> Result<(), Infallible> {
        self.matrices.push(matrix);
        Ok(())
    }

    fn vector(&mut self, vector: &'a V) -> Result<(), Infallible> {
        self.vectors.push(vector);
        Ok(())
    }
}

impl<M, V> Network<M, V> {
    pub fn convert<'a, C: Convert<'a, M, V>>(
        &'a self,
        to: &mut C,
    ) -> Result<Network<C::Matrix, C::Vector>, C::Error> {
        let embedding = to.matrix(&self.embedding)?;
        let mut sublayers = Vec::with_capacity(self.sublayers.len());
        for sublayer in &self.sublayers {
            to.enter(Some(sublayer.layer));
            let norm = to.vector(&sublayer.norm)?;
            let mut mixers = Vec::with_capacity(sublayer.mixers.len());
            for mixer in &sublayer.mixers {
                mixers.push(convert_mixer(mixer, to)?);
            }
            sublayers.push(Sublayer { layer: sublayer.layer, norm, mixers });
        }
        to.enter(None);
        Ok(Network {
            embedding,
            sublayers,
            norm: to.vector(&self.norm)?,
            head: optional_matrix(&self.head, to)?,
            scalars: self.scalars,
        })
    }

    /// Every matrix and every vector.
    pub fn tensors(&self) -> (Vec<&M>, Vec<&V>) {
        let mut collector = Collector { matrices: Vec::new(), vectors: Vec::new() };
        let Ok(_) = self.convert(&mut collector);
        (collector.matrices, collector.vectors)
    }
}

fn convert_mixer<'a, M, V, C: Convert<'a, M, V>>(
    mixer: &'a Mixer<M, V>,
    to: &mut C,
) -> Result<Mixer<C::Matrix, C::Vector>, C::Error> {
    Ok(match mixer {
        Mixer::Mamba(mamba) => Mixer::Mamba(Mamba {
            shape: mamba.shape,
            kernel: mamba.kernel,
            z: to.matrix(&mamba.z)?,
            xbc: to.matrix(&mamba.xbc)?,
            dt: to.matrix(&mamba.dt)?,
            out: to.matrix(&mamba.out)?,
            conv: to.vector(&mamba.conv)?,
            conv_bias: optional_vector(&mamba.conv_bias, to)?,
            dt_bias: to.vector(&mamba.dt_bias)?,
            a_log: to.vector(&mamba.a_log)?,
            d: to.vector(&mamba.d)?,
            norm: optional_vector(&mamba.norm, to)?,
            norm_before_gate: mamba.norm_before_gate,
        }),
        Mixer::Delta(delta) => Mixer::Delta(Delta {
            shape: delta.shape,
            kernel: delta.kernel,
            qkv: to.matrix(&delta.qkv)?,
            z: to.matrix(&delta.z)?,
            dt: to.matrix(&delta.dt)?,
            beta: to.matrix(&delta.beta)?,
            out: to.matrix(&delta.out)?,
            conv: to.vector(&delta.conv)?,
            dt_bias: to.vector(&delta.dt_bias)?,
            a_log: to.vector(&delta.a_log)?,
            norm: to.vector(&delta.norm)?,
        }),
        Mixer::Attention(attention) => Mixer::Attention(Attention {
            shape: attention.shape,
            q: to.matrix(&attention.q)?,
            k: to.matrix(&attention.k)?,
            v: to.matrix(&attention.v)?,
            out: to.matrix(&attention.out)?,
            q_norm: optional_vector(&attention.q_norm, to)?,
            k_norm: optional_vector(&attention.k_norm, to)?,
            rotary: attention.rotary.clone(),
            gate: optional_matrix(&attention.gate, to)?,
        }),
        Mixer::Mlp(mlp) => Mixer::Mlp(convert_mlp(mlp, to)?),
        Mixer::Experts(experts) => Mixer::Experts(Experts {
            routing: experts.routing,
            router: to.matrix(&experts.router)?,
            router_bias: optional_vector(&experts.router_bias, to)?,
            routed: convert_mlp(&experts.routed, to)?,
            shared: experts.shared.as_ref().map(|shared| convert_mlp(shared, to)).transpose()?,
            shared_gate: optional_matrix(&experts.shared_gate, to)?,
            latent: match &experts.latent {
                Some((into, back)) => Some((to.matrix(into)?, to.matrix(back)?)),
                None => None,
            },
        }),
    })
}

fn convert_mlp<'a, M, V, C: Convert<'a, M, V>>(
    mlp: &'a Mlp<M>,
    to: &mut C,
) -> Result<Mlp<C::Matrix>, C::Error> {
    let gate = optional_matrix(&mlp.gate, to)?;
    Ok(Mlp { gate, up: to.matrix(&mlp.up)?, down: to.matrix(&mlp.down)? })
}

fn optional_matrix<'a, M, V, C: Convert<'a, M, V>>(
    matrix: &'a Option<M>,
    to: &mut C,
) -> Result<Option<C::Matrix>, C::Error> {
    matrix.as_ref().map(|matrix| to.matrix(matrix)).transpose()
}

fn optional_vector<'a, M, V, C: Convert<'a, M, V>>(
    vector: &'a Option<V>,
    to: &mut C,
) -> Result<Option<C::Vector>, C::Error> {
    vector.as_ref().map(|vector| to.vector(vector)).transpose()
}
