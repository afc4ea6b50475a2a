//! Walking every tensor of a `Network`.

use anyhow::Result;

use super::architecture::{Attention, Block, Experts, Mamba, Mixer, Mlp, Network};

type Convert<'a, A, B> = &'a mut dyn FnMut(&A) -> Result<B>;

impl<M, V> Network<M, V> {
    /// The same network with every matrix and vector converted.
    pub fn try_map<N, W>(&self, m: Convert<M, N>, v: Convert<V, W>) -> Result<Network<N, W>> {
        let embedding = m(&self.embedding)?;
        let blocks = self.blocks.iter().map(|block| {
            Ok(Block {
                layer: block.layer,
                norm: v(&block.norm)?,
                mixer: block.mixer.try_map(m, v)?,
            })
        });
        Ok(Network {
            embedding,
            blocks: blocks.collect::<Result<_>>()?,
            norm: v(&self.norm)?,
            head: self.head.as_ref().map(m).transpose()?,
            scalars: self.scalars,
        })
    }

    pub fn visit(&self, mut matrix: impl FnMut(&M), mut vector: impl FnMut(&V)) {
        // Neither conversion can fail.
        let _ =
            self.try_map(&mut |m| Ok(()).map(|()| matrix(m)), &mut |v| Ok(()).map(|()| vector(v)));
    }
}

impl<M, V> Mixer<M, V> {
    fn try_map<N, W>(&self, m: Convert<M, N>, v: Convert<V, W>) -> Result<Mixer<N, W>> {
        Ok(match self {
            Self::Mamba(it) => Mixer::Mamba(Mamba {
                shape: it.shape,
                kernel: it.kernel,
                z: m(&it.z)?,
                xbc: m(&it.xbc)?,
                dt: m(&it.dt)?,
                out: m(&it.out)?,
                conv: v(&it.conv)?,
                conv_bias: it.conv_bias.as_ref().map(&mut *v).transpose()?,
                dt_bias: v(&it.dt_bias)?,
                a_log: v(&it.a_log)?,
                d: v(&it.d)?,
                norm: v(&it.norm)?,
            }),
            Self::Attention(it) => Mixer::Attention(Attention {
                shape: it.shape,
                q: m(&it.q)?,
                k: m(&it.k)?,
                v: m(&it.v)?,
                out: m(&it.out)?,
            }),
            Self::Mlp(it) => Mixer::Mlp(it.try_map(m)?),
            Self::Experts(it) => Mixer::Experts(Experts {
                routing: it.routing,
                router: m(&it.router)?,
                router_bias: it.router_bias.as_ref().map(v).transpose()?,
                routed: it.routed.try_map(m)?,
                shared: it.shared.as_ref().map(|shared| shared.try_map(m)).transpose()?,
                latent: match &it.latent {
                    Some((into, back)) => Some((m(into)?, m(back)?)),
                    None => None,
                },
            }),
        })
    }
}

impl<M> Mlp<M> {
    fn try_map<N>(&self, m: Convert<M, N>) -> Result<Mlp<N>> {
        let gate = self.gate.as_ref().map(&mut *m).transpose()?;
        Ok(Mlp { gate, up: m(&self.up)?, down: m(&self.down)? })
    }
}
