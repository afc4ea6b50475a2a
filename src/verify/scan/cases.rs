//! The seeded cases of a scan. Each exposes a kind of mistake that has shipped.

use fastrand::Rng;
use rayon::prelude::*;

use super::Scan;
use super::reference::{Inputs, Sizes, Solution};
use crate::model::encoding::Dtype;

/// The error that f32 is allowed, as a share of the largest true value.
pub const TOLERANCE: f64 = 1e-4;
/// What a half type is allowed, in its epsilons.
const HALF_EPSILONS: f64 = 5.0;
/// The most that is added for the rounding of a summed log-decay.
const MOST_FOR_DECAY: f64 = 0.02;
/// The chunks that the cases straddle, where the scan's own is not known.
pub const USUAL_CHUNKS: [usize; 5] = [16, 32, 64, 128, 256];

/// How a case is drawn. Pairs are ranges.
#[derive(Clone)]
pub struct Recipe {
    pub sizes: Sizes,
    pub lengths: Vec<usize>,
    /// After the longest row.
    pub padding: usize,
    pub has_a_state: bool,
    pub dtype: Dtype,
    pub raw_dt: (f32, f32),
    pub a_log: (f32, f32),
    pub dt_limit: (f32, f32),
    /// Multiplies q and k.
    pub key_scale: f32,
    /// Then each correction nearly undoes the one before, which is hardest for the block form.
    pub has_keys_alike: bool,
    pub raw_beta: (f32, f32),
    /// Added to the limit, for rounding that this case magnifies.
    pub slack: f64,
}

pub struct Case {
    pub name: String,
    pub dtype: Dtype,
    pub inputs: Inputs,
    pub truth: Solution,
    /// The error that a scan in f32 is allowed.
    pub limit: f64,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            sizes: Sizes { heads: 4, groups: 2, key_size: 16, value_size: 32 },
            lengths: vec![1],
            padding: 0,
            has_a_state: true,
            dtype: Dtype::F32,
            raw_dt: (-4.0, -1.0),
            a_log: (-3.0, 0.5),
            dt_limit: (0.0, f32::INFINITY),
            key_scale: 1.0,
            has_keys_alike: false,
            raw_beta: (-2.0, 4.0),
            slack: 0.0,
        }
    }
}

/// The cases for a scan whose chunk is one of the `chunks`, which are sorted.
pub fn cases(scan: Scan, chunks: &[usize], dtype: Dtype) -> Vec<Case> {
    let recipes = recipes(scan, chunks, dtype).into_par_iter().enumerate();
    recipes.map(|(seed, (name, recipe))| recipe.draw(name, scan, seed as u64)).collect()
}

fn recipes(scan: Scan, chunks: &[usize], dtype: Dtype) -> Vec<(String, Recipe)> {
    let (least, most) = (chunks[0], chunks[chunks.len() - 1]);
    let (short, long) = (least.min(5), 3 * most + 5);
    // One group leaves a mistake with groups to the cases that are named for them.
    let sizes = Sizes { groups: if scan == Scan::Ssd { 1 } else { 2 }, ..Recipe::default().sizes };
    let of =
        |lengths: &[usize]| Recipe { lengths: lengths.into(), dtype, sizes, ..Recipe::default() };
    let empty = |tokens| Recipe { has_a_state: false, ..of(&[tokens]) };
    let sized = |heads, groups, key_size, value_size| Recipe {
        sizes: Sizes { heads, groups, key_size, value_size },
        ..of(&[most + 9; 2])
    };
    let slow = |lengths: &[usize]| Recipe { a_log: (-7.0, -3.0), ..of(lengths) };
    let fading =
        Recipe { a_log: (-6.5, -3.0), raw_dt: (-5.5, -4.5), raw_beta: (-8.0, -6.0), ..of(&[4099]) };
    let mut named = vec![
        ("short, empty state", empty(short)),
        ("long, empty state", empty(long)),
        ("short, carried state", of(&[short])),
        ("long, carried state", of(&[long])),
        ("one token, empty state", empty(1)),
        ("one token, carried state", of(&[1])),
        ("two tokens, carried state", of(&[2])),
        ("exact multiples, carried", slow(&[3 * most])),
        ("a batch of three", slow(&[most + 9; 3])),
        ("a batch of three, one token", of(&[1; 3])),
        ("padding, short", of(&[7, 1, 4])),
        ("padding, long", slow(&[most + 1, long, most, 2 * most - 1, least + 2])),
        ("padding in every row", Recipe { padding: 3, ..of(&[least + 1, 2]) }),
        ("four groups", sized(8, 4, 16, 16)),
        ("a group for each head", sized(4, 4, 32, 16)),
        ("odd head sizes", sized(6, 2, 12, 20)),
        ("heads just past 32", sized(3, 1, 40, 33)),
        ("large heads", sized(2, 1, 128, 64)),
        ("slowly decaying heads", Recipe { raw_beta: (-6.0, -3.0), ..slow(&[5 * most + 7]) }),
        ("a state that fades over 4,099 tokens", fading),
        ("fast decay", Recipe { a_log: (0.0, 2.8), raw_dt: (-1.0, 1.0), ..of(&[2 * most + 5]) }),
        ("extreme decay", Recipe { a_log: (-3.0, 7.5), raw_dt: (0.5, 1.5), ..of(&[most + 9]) }),
    ];
    if scan == Scan::Ssd {
        let limited = |lengths: &[usize]| Recipe {
            raw_dt: (-9.0, 2.0),
            dt_limit: (0.03125, 0.125),
            ..of(lengths)
        };
        named.extend([
            // ln(1 + exp(x)) loses digits here, which is no mistake.
            ("dt below 0.001", Recipe { raw_dt: (-10.0, -8.0), slack: 2e-3, ..empty(most + 9) }),
            ("dt above time_step_limit", limited(&[most + 9])),
            ("dt above time_step_limit, one token", limited(&[1; 8])),
            (
                "raw dt above 88",
                Recipe { raw_dt: (90.0, 120.0), a_log: (-11.0, -7.0), ..of(&[least + 3]) },
            ),
        ]);
    } else {
        named.extend([
            ("tiny q and k", Recipe { key_scale: 1e-3, ..of(&[most + 9]) }),
            ("tiny q and k, one token", Recipe { key_scale: 1e-3, ..of(&[1]) }),
            (
                "slow decay, keys alike",
                Recipe { has_keys_alike: true, slack: 4e-4, ..slow(&[long]) },
            ),
        ]);
    }
    let around = chunks.iter().flat_map(|&it| [it - 1, it, it + 1]).filter(|&it| it > 0);
    let around = around.map(|tokens| (format!("{tokens} tokens"), of(&[tokens])));
    named.into_iter().map(|(name, recipe)| (name.to_owned(), recipe)).chain(around).collect()
}

/// Uniform values that `dtype` holds exactly.
pub fn noise(rng: &mut Rng, dtype: Dtype, len: usize, (low, high): (f32, f32)) -> Vec<f32> {
    dtype.decode(&dtype.encode((0..len).map(|_| low + (high - low) * rng.f32())))
}

impl Recipe {
    pub fn draw(&self, name: String, scan: Scan, seed: u64) -> Case {
        let Self { sizes, dtype, .. } = *self;
        let longest = self.lengths.iter().copied().max().unwrap_or(1);
        let tokens = longest + self.padding;
        let (mut rng, batch) = (Rng::with_seed(seed), self.lengths.len());
        let decays = sizes.heads * if scan == Scan::Kda { sizes.key_size } else { 1 };
        // Spread evenly, so that both ends of the range are there.
        let (low, high) = self.a_log;
        let spread =
            (0..decays).map(|it| low + (high - low) * it as f32 / (decays - 1).max(1) as f32);
        let mut a_log = dtype.decode(&dtype.encode(spread));
        rng.shuffle(&mut a_log);
        let mut noise = |len, range| noise(&mut rng, dtype, len, range);
        let state = if self.has_a_state { (-1.0, 1.0) } else { (0.0, 0.0) };
        let mut inputs = Inputs {
            scan,
            sizes,
            tokens,
            lengths: self.lengths.clone(),
            channels: noise(batch * tokens * sizes.channels(), (-1.0, 1.0)),
            dt: noise(batch * tokens * decays, self.raw_dt),
            dt_bias: noise(decays, (-0.5, 0.5)),
            a_log,
            dt_limit: self.dt_limit,
            d_or_beta: match scan {
                Scan::Ssd => noise(sizes.heads, (0.1, 0.3)),
                _ => noise(batch * tokens * sizes.heads, self.raw_beta),
            },
            state: noise(batch * sizes.heads * sizes.head_state(), state),
        };
        self.shape_keys(&mut inputs);
        let limit = TOLERANCE + self.slack + rounding_of_the_decay(&inputs);
        Case { name, dtype, truth: inputs.truth(), inputs, limit }
    }

    fn shape_keys(&self, inputs: &mut Inputs) {
        let (width, [queries, keys, _]) =
            (self.sizes.groups * self.sizes.key_size, inputs.offsets());
        let first = inputs.channels[keys..][..width].to_vec();
        for token in inputs.channels.chunks_mut(self.sizes.channels()) {
            token[queries..][..width].iter_mut().for_each(|it| *it *= self.key_scale);
            for (key, first) in token[keys..][..width].iter_mut().zip(&first) {
                *key =
                    if self.has_keys_alike { first + *key / 50.0 } else { *key * self.key_scale };
            }
        }
        inputs.channels = self.dtype.decode(&self.dtype.encode(inputs.channels.iter().copied()));
    }
}

/// A right scan may subtract sums of log-decays, each rounded to f32.
fn rounding_of_the_decay(inputs: &Inputs) -> f64 {
    let summed = |head| -> f64 {
        let fastest = |at| {
            inputs.token(at, head, inputs.reading(head)).log_decay.into_iter().fold(0.0, f64::min)
        };
        -(0..inputs.tokens).map(fastest).sum::<f64>()
    };
    let largest = (0..inputs.sizes.heads).map(summed).fold(0.0, f64::max);
    (largest * f64::from(f32::EPSILON)).min(MOST_FOR_DECAY)
}

impl Case {
    /// The name of its file, without the extension.
    pub fn stem(&self) -> String {
        self.name.replace(',', "").replace([' ', '.', '_'], "-")
    }

    /// The error that a scan is allowed if it computes in the type of the inputs.
    pub fn limit_in_its_type(&self) -> f64 {
        self.limit.max(HALF_EPSILONS * f64::from(self.dtype.epsilon()))
    }
}
