//! The longest prompt that fits.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::util::law::Law;
use crate::util::limits;

/// A dry run may take time with its length, so the search starts from this one.
const FIRST_LENGTH: usize = 16_384;
/// That of an engine with strides takes no longer for many of them, so its search starts here.
const COMMON_CONTEXT: usize = 262_144;
/// After this many dry runs, curves have stopped helping, and the range is halved instead.
const MOST_GUESSES: usize = 12;

/// The most tokens, up to the `context`, at which the `excess` over a limit is not above zero: 0 if
/// not even one fits. Each `excess` costs a dry run. An engine that works in a `stride` of tokens
/// has a peak that rises along a line from one stride to the next, but not within one.
pub fn longest_prompt(
    mut excess: impl FnMut(usize) -> Result<f64>,
    context: Option<usize>,
    stride: Option<usize>,
) -> Result<usize> {
    let most = context.unwrap_or(usize::MAX).min(limits::TOKENS);
    let Some(stride) = stride.filter(|&stride| stride < most) else {
        return narrow(excess, 0, most + 1, |fits, too_long, tried| match *tried {
            _ if too_long > most => Some(FIRST_LENGTH.max(4 * fits)),
            [_] => Some(1),
            [.., a, b, c] => Some(crossing(&Law::parabola(&[a, b, c]), fits, too_long)),
            _ => None,
        });
    };
    let (mut known, last) = (BTreeMap::new(), (most - 1).div_ceil(stride) + 1);
    let length = |index: usize| ((index - 1) * stride + 1).min(most);
    let at_index = |index| excess(length(index)).inspect(|it| _ = known.insert(index, *it));
    let index = narrow(at_index, 0, last + 1, |fits, too_long, tried| match *tried {
        [] => Some(COMMON_CONTEXT.div_ceil(stride) + 1),
        [_] => Some(if too_long > last { 4 * fits } else { 3 }),
        [.., a, b] => Some(crossing(&Law::line(&[a, b]), fits, too_long)),
    })?;
    if index == 0 || index == last {
        return Ok(if index == 0 { 0 } else { most });
    }
    // The peak stays that of the last whole stride until the rest is nearly a whole one too.
    let (level, top) = (known[&index], (length(index + 1) as f64, known[&(index + 1)]));
    narrow(excess, length(index), length(index + 1), |fits, too_long, tried| {
        let rising: Vec<_> = [top].iter().chain(tried).copied().filter(|it| it.1 > level).collect();
        match rising[..] {
            _ if tried.is_empty() => Some(too_long.saturating_sub(stride / 32 + 1)),
            [.., a, b] if a.1 != b.1 => Some(crossing(&Law::line(&[a, b]), fits, too_long)),
            _ => None,
        }
    })
}

/// The last n from `fits` to before `too_long` where the rising `f` is at most zero. From both ends
/// and the points that were tried, `guess` says where to try next, or has the range halved.
fn narrow(
    mut f: impl FnMut(usize) -> Result<f64>,
    mut fits: usize,
    mut too_long: usize,
    guess: impl Fn(usize, usize, &[(f64, f64)]) -> Option<usize>,
) -> Result<usize> {
    let mut tried = Vec::new();
    while too_long - fits > 1 {
        let guessed = guess(fits, too_long, &tried).filter(|_| tried.len() < MOST_GUESSES);
        let next = guessed.unwrap_or(fits.midpoint(too_long)).clamp(fits + 1, too_long - 1);
        let value = f(next)?;
        tried.push((next as f64, value));
        if value <= 0.0 { fits = next } else { too_long = next }
    }
    Ok(fits)
}

/// The last place from `low` to before `high` where the rising `law` is at most zero.
fn crossing(law: &Law, mut low: usize, mut high: usize) -> usize {
    while high - low > 1 {
        let middle = low.midpoint(high);
        if law.at(middle as f64) <= 0.0 { low = middle } else { high = middle }
    }
    low
}

#[test]
fn the_search_finds_the_last_length_that_fits_whatever_the_curve() {
    let curves: [fn(f64) -> f64; 4] =
        [|n| n, |n| n * n, |n| (40.0 * n).max(n * n / 900.0), |n| (n / 512.0).ceil() * 1e6];
    for curve in curves {
        for budget in [0.5, 1.0, 977.0, 3e6, 4e8, 1e13] {
            let expected = (1..=100_000).take_while(|&n| curve(n as f64) <= budget).count();
            for stride in [None, Some(1), Some(256), Some(2048), Some(99_999)] {
                let found = longest_prompt(|n| Ok(curve(n as f64) - budget), Some(100_000), stride);
                assert_eq!(found.unwrap(), expected);
            }
        }
    }
}
