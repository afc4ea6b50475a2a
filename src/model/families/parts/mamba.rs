//! The Mamba-2 mixer.

use anyhow::Result;

use super::ensure_width;
use crate::model::config::{Config, ensure_divides};
use crate::model::network::{Mamba, SsdShape};
use crate::model::spec::{MatrixSpec, Role, Runs, VectorSpec};

pub struct MambaSizes {
    pub shape: SsdShape,
    pub kernel: usize,
    pub conv_bias: bool,
}

impl MambaSizes {
    /// From the `mamba_*` keys of Bamba, which Granite and Falcon-H1 share.
    pub fn from_bamba_keys(config: &Config) -> Result<Self> {
        let (heads, groups) =
            (config.size(&["mamba_n_heads"])?, config.size_or(&["mamba_n_groups"], 1)?);
        ensure_divides(("`mamba_n_groups`", groups), ("`mamba_n_heads`", heads))?;
        let head_size = if config.get("mamba_d_head").is_none_or(|size| size == "auto") {
            let inner = Self::stated_width(config)?;
            ensure_divides(("`mamba_n_heads`", heads), inner)?;
            inner.1 / heads
        } else {
            config.size(&["mamba_d_head"])?
        };
        Ok(Self {
            shape: SsdShape {
                heads,
                head_size,
                groups,
                state_size: config.size_or(&["mamba_d_state"], 256)?,
                dt_limit: config.dt_limit("time_step_limit")?,
            },
            kernel: config.size_or(&["mamba_d_conv"], 4)?,
            conv_bias: config.flag_or(&["mamba_conv_bias"], true)?,
        })
    }

    /// Refuses heads that do not add up to the width that the config also states.
    pub fn checked_against_width(self, config: &Config) -> Result<Self> {
        let ((keys, stated), inner) = (Self::stated_width(config)?, self.shape.inner());
        anyhow::ensure!(
            stated == inner,
            "`mamba_n_heads` × `mamba_d_head` is {inner}, but {keys} is {stated}"
        );
        Ok(self)
    }

    /// The width of all heads, and the keys that give it.
    fn stated_width(config: &Config) -> Result<(&'static str, usize)> {
        if let Some(width) = config.optional_size(&["mamba_d_ssm"])? {
            return Ok(("`mamba_d_ssm`", width));
        }
        let expand = config.positive(&["mamba_expand"])?.unwrap_or(2.0);
        let width = (expand * config.size(&["hidden_size"])? as f64) as usize;
        anyhow::ensure!(width > 0, "`mamba_expand` × `hidden_size` is less than 1");
        ensure_width("`mamba_expand` × `hidden_size`", width)?;
        Ok(("`mamba_expand` × `hidden_size`", width))
    }

    pub fn mixer(&self, module: &str, hidden: usize) -> Result<Mamba<MatrixSpec, VectorSpec>> {
        let Self { shape, kernel, conv_bias } = *self;
        ensure_divides(("the SSM's groups", shape.groups), ("its heads", shape.heads))?;
        let (inner, channels, heads) = (shape.inner(), shape.channels(), shape.heads);
        ensure_width("the Mamba-2 layer", channels)?;
        let in_proj = |first, rows| {
            let runs = vec![Runs::one(first, rows)];
            MatrixSpec::part(format!("{module}.in_proj"), inner + channels + heads, runs, hidden)
        };
        let vector = |name, len, role| VectorSpec::new(format!("{module}.{name}"), len, role);
        Ok(Mamba {
            shape,
            kernel,
            z: in_proj(0, inner),
            xbc: in_proj(inner, channels),
            dt: in_proj(inner + channels, heads),
            out: MatrixSpec::whole(format!("{module}.out_proj"), hidden, inner),
            conv: vector("conv1d.weight", channels * kernel, Role::Conv { kernel }),
            conv_bias: conv_bias.then(|| vector("conv1d.bias", channels, Role::ConvBias)),
            dt_bias: vector("dt_bias", heads, Role::DtBias),
            a_log: vector("A_log", heads, Role::ALog),
            d: vector("D", heads, Role::Gain),
            norm: Some(vector("norm.weight", inner, Role::Gain)),
            norm_before_gate: false,
        })
    }
}
