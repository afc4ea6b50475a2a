//! Known mistakes, each made on purpose. They show that the cases can fail, and they name a failure.

use half::bf16;
use serde::Serialize;
use strum::{EnumIter, IntoEnumIterator};

use super::Scan;
use super::reference::{Inputs, NORM_EPS, Reading, Solution, Token, read};

/// Above this, exp overflows in f32.
const LARGEST_EXPONENT: f64 = 88.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mistake {
    DroppedState,
    FirstRowState,
    IgnoredPadding,
    PaddingDecays,
    DtFloor,
    NoUpperLimit,
    NoLimits,
    NoLimitsInDecoding,
    TiledGroups,
    TiledKeys,
    WholeNorm,
    NoSkip,
    NoEpsilon,
    MeanEpsilon,
    UnscaledQuery,
    LateDecay,
    HeadDecay,
    SoftplusOverflow,
    Overflow,
    LostCarry,
    StaleState,
    WrongAxis,
    NoCorrection,
    DroppedTail,
    StalePosition,
    HalfState,
}

use Mistake::*;

impl Mistake {
    pub fn of(scan: Scan) -> impl Iterator<Item = Self> {
        Self::iter().filter(move |mistake| match mistake {
            DtFloor | NoUpperLimit | NoLimits | NoLimitsInDecoding | TiledGroups | WholeNorm
            | NoSkip | SoftplusOverflow | WrongAxis | StalePosition => scan == Scan::Ssd,
            TiledKeys | NoEpsilon | MeanEpsilon | UnscaledQuery | NoCorrection => scan != Scan::Ssd,
            HeadDecay => scan == Scan::Kda,
            _ => true,
        })
    }

    pub fn name(self) -> String {
        crate::archive::stored_name(self)
    }

    pub fn depends_on_the_chunk(self) -> bool {
        [
            Overflow,
            LostCarry,
            StaleState,
            WrongAxis,
            NoCorrection,
            DroppedTail,
            StalePosition,
            HalfState,
        ]
        .contains(&self)
    }

    /// What to look for.
    pub fn advice(self) -> &'static str {
        match self {
            DroppedState => "the scan starts from zeros, and ignores the state that it is given",
            FirstRowState => "every row of the batch starts from the first row's state",
            IgnoredPadding => {
                "padding changes a row's state. Check that each row's length or mask reaches the scan and the convolution"
            }
            PaddingDecays => {
                "padding adds nothing to the state, but still decays it. Mask the decay too"
            }
            DtFloor => {
                "dt is floored at 0.001 (`time_step_min`), and is not clamped to `time_step_limit`"
            }
            NoUpperLimit => "dt is not clamped to the upper end of `time_step_limit`",
            NoLimits => "dt is not clamped to `time_step_limit`",
            NoLimitsInDecoding => {
                "dt is clamped to `time_step_limit` in prefill, but not in the path for a single token"
            }
            TiledGroups => {
                "head h takes group h mod G of B and C. Repeat each group, and do not tile them"
            }
            TiledKeys => {
                "value head h takes key head h mod Hk. Repeat each key head, and do not tile them"
            }
            WholeNorm => "the gated norm runs over all channels, and not over each group's",
            NoSkip => "D·x is left out of the output",
            NoEpsilon => {
                "q and k are divided by their plain length. Add 1e-6 to the sum of squares, under the root"
            }
            MeanEpsilon => {
                "the 1e-6 is added to the mean of the squares of q and k, as in an RMS norm, and not to their sum"
            }
            UnscaledQuery => "q is not divided by the root of its size",
            LateDecay => "the state decays after a token's update, and not before it",
            HeadDecay => "a head's channels all take their mean decay, and not each its own",
            SoftplusOverflow => {
                "softplus overflows for a raw dt above 88. Return large inputs as they are"
            }
            Overflow => {
                "an exponential overflows where a chunk's summed log-decay is below -88. Subtract and mask before the exp"
            }
            LostCarry => {
                "each chunk starts from an empty state, and not from that of the chunk before it"
            }
            StaleState => "a chunk starts from a state that is one chunk too old",
            WrongAxis => "the sum of the states between chunks runs over the wrong axis",
            NoCorrection => {
                "a token is corrected for the state that entered its chunk, but not for the chunk's earlier tokens"
            }
            DroppedTail => "the final state leaves out a last chunk that is not full",
            StalePosition => {
                "a prior state decays from the start of its chunk, and not from where it was left"
            }
            HalfState => "the state is rounded to 16 bits. Keep it in f32",
        }
    }

    /// `WholeNorm` is made after the scan, so its scan is right.
    pub fn solve(self, inputs: &Inputs, chunk: usize) -> Solution {
        inputs.by_head(|row, head, state| {
            let length = inputs.lengths[row];
            let is_padded = [IgnoredPadding, PaddingDecays].contains(&self);
            let tokens: Vec<_> = (0..if is_padded { inputs.tokens } else { length })
                .map(|at| self.token(inputs, row * inputs.tokens + at, head, at >= length))
                .collect();
            match self {
                DroppedState => state.fill(0.0),
                FirstRowState => {
                    let first = &inputs.state[head * state.len()..][..state.len()];
                    *state = first.iter().map(|&it| it.into()).collect();
                }
                StalePosition => (0..chunk / 2).for_each(|_| tokens[0].decay(state)),
                _ => {}
            }
            let mut y = self.scan(inputs.scan, &tokens, chunk, state);
            y.truncate(length);
            y
        })
    }

    fn token(self, inputs: &Inputs, at: usize, head: usize, is_padding: bool) -> Token {
        let (right, sizes) = (inputs.reading(head), inputs.sizes);
        let reading = match self {
            DtFloor => Reading { dt_limit: (0.001, f32::INFINITY), ..right },
            NoUpperLimit => Reading { dt_limit: (right.dt_limit.0, f32::INFINITY), ..right },
            NoLimits => Reading { dt_limit: (0.0, f32::INFINITY), ..right },
            NoLimitsInDecoding
                if inputs.tokens == 1 && inputs.state.iter().any(|it| *it != 0.0) =>
            {
                Reading { dt_limit: (0.0, f32::INFINITY), ..right }
            }
            TiledGroups | TiledKeys => Reading { group: head % sizes.groups, ..right },
            NoEpsilon => Reading { norm_eps: 0.0, ..right },
            MeanEpsilon => Reading { norm_eps: NORM_EPS * sizes.key_size as f64, ..right },
            _ => right,
        };
        let mut token = inputs.token(at, head, reading);
        match self {
            NoSkip => token.skip = 0.0,
            PaddingDecays if is_padding => token.rate = 0.0,
            SoftplusOverflow if token.rate > LARGEST_EXPONENT => token.rate = f64::INFINITY,
            UnscaledQuery => {
                token.query.iter_mut().for_each(|it| *it *= (sizes.key_size as f64).sqrt())
            }
            HeadDecay => {
                token.log_decay = vec![token.log_decay.iter().sum::<f64>() / sizes.key_size as f64]
            }
            _ => {}
        }
        token
    }

    fn scan(
        self,
        scan: Scan,
        tokens: &[Token],
        chunk: usize,
        state: &mut Vec<f64>,
    ) -> Vec<Vec<f64>> {
        let (mut y, mut stale) = (Vec::new(), state.clone());
        let mut boundaries =
            (self == WrongAxis).then(|| summed_over_the_wrong_axis(tokens, chunk, state));
        for block in tokens.chunks(chunk) {
            match self {
                LostCarry if !y.is_empty() => state.fill(0.0),
                StaleState => std::mem::swap(&mut stale, state),
                _ => {}
            }
            if let Some(boundaries) = &mut boundaries {
                *state = boundaries.remove(0);
            }
            let (mut entered, mut exponent) = (state.clone(), 0.0);
            for token in block {
                match self {
                    LateDecay => {}
                    NoCorrection => {
                        [&mut *state, &mut entered].into_iter().for_each(|it| token.decay(it))
                    }
                    _ => token.decay(state),
                }
                let corrected = if self == NoCorrection { &entered } else { &*state };
                let held = (scan != Scan::Ssd).then(|| read(corrected, &token.key));
                token.write(state, held);
                if self == LateDecay {
                    token.decay(state);
                }
                exponent -= token.log_decay.iter().copied().fold(0.0, f64::min);
                if self == Overflow && exponent > LARGEST_EXPONENT {
                    state.fill(f64::NAN);
                }
                y.push(token.output(state));
            }
            match self {
                DroppedTail if block.len() < chunk => *state = entered,
                HalfState => state.iter_mut().for_each(|it| *it = bf16::from_f64(*it).to_f64()),
                _ => {}
            }
        }
        if let Some(mut boundaries) = boundaries {
            *state = boundaries.remove(0);
        }
        y
    }
}

/// The states at the chunks' boundaries. Each should be the sum of what the earlier chunks added,
/// decayed to there. Here it is what the last chunk added, times the sum of its later decays.
fn summed_over_the_wrong_axis(tokens: &[Token], chunk: usize, prior: &[f64]) -> Vec<Vec<f64>> {
    let (mut added, mut decays) = (vec![prior.to_vec()], Vec::new());
    for block in tokens.chunks(chunk) {
        let mut state = vec![0.0; prior.len()];
        for token in block {
            token.decay(&mut state);
            token.write(&mut state, None);
        }
        added.push(state);
        decays.push(block.iter().map(|it| it.log_decay[0]).sum::<f64>().exp());
    }
    for (index, state) in added.iter_mut().enumerate() {
        let weight = decays[index..].iter().rfold(1.0, |later, decay| 1.0 + decay * later);
        state.iter_mut().for_each(|entry| *entry *= weight);
    }
    added
}
