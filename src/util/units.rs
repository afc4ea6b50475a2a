//! Sizes, counts and durations as users type and read them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::util::limits;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// `20GiB` and `20G` are binary, `20GB` is decimal.
pub fn parse_size(text: &str) -> Result<u64> {
    let advice = || format!("`{text}` is not a size: write it like 20GiB, 512M or 20GB");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let number: f64 = number.trim().parse().with_context(advice)?;
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix));
    let factor = match power {
        None if unit == "b" || (unit.is_empty() && number == 0.0) => 1.0,
        None if unit.is_empty() && number >= MIB as f64 => 1.0,
        Some(power) if matches!(&unit[1..], "" | "i" | "ib") => 1024f64.powi(power as i32 + 1),
        Some(power) if &unit[1..] == "b" => 1000f64.powi(power as i32 + 1),
        _ => bail!(advice()),
    };
    let bytes = number * factor;
    ensure!((0.0..2f64.powi(60)).contains(&bytes), "`{text}` is not between 0 and 1 EiB");
    Ok(bytes as u64)
}

/// `90`, `90s`, `1.5m` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero())
        .with_context(|| format!("`{text}` is not a positive duration: write it like 90s or 10m"))
}

/// A count of tokens, where `k` is 1024.
pub fn parse_tokens(text: &str) -> Result<usize> {
    let text = text.trim();
    let (digits, factor) = text.strip_suffix(['k', 'K']).map_or((text, 1), |rest| (rest, 1024));
    let count: u128 =
        digits.trim().replace('_', "").parse().ok().with_context(|| {
            format!("`{text}` is not a number of tokens: write it like 1519 or 2k")
        })?;
    let (count, most) = (count.saturating_mul(factor), limits::TOKENS);
    ensure!(
        (1..=most as u128).contains(&count),
        "{text} tokens is outside the limit of 1 to {most}"
    );
    Ok(count as usize)
}

/// The same, where none is allowed too.
pub fn parse_tokens_or_zero(text: &str) -> Result<usize> {
    if text.trim() == "0" { Ok(0) } else { parse_tokens(text) }
}

/// `1519,3019`, `1k,2k` or `512..4096:512`, sorted and without repeats.
pub fn parse_lengths(text: &str) -> Result<Vec<usize>> {
    let mut lengths = Vec::new();
    for item in text.split(',').filter(|item| !item.trim().is_empty()) {
        let range = match item.split_once("..") {
            None => parse_tokens(item).map(|length| (length..=length).step_by(1))?,
            Some((first, rest)) => {
                let (last, step) = rest.split_once(':').with_context(|| {
                    format!("the range `{item}` has no step: write it like 512..4096:512")
                })?;
                let (first, last) = (parse_tokens(first)?, parse_tokens(last)?);
                ensure!(first <= last, "the range `{item}` runs backwards: swap its ends");
                (first..=last).step_by(parse_tokens(step)?)
            }
        };
        lengths.extend(range.take(limits::LENGTHS + 1));
        let most = limits::LENGTHS;
        ensure!(lengths.len() <= most, "more lengths than the limit of {most}: use a larger step");
    }
    ensure!(!lengths.is_empty(), "no prompt lengths: write them like 1k,2k or 512..4096:512");
    lengths.sort_unstable();
    lengths.dedup();
    Ok(lengths)
}

/// The binary unit in which `bytes` reads best.
pub fn unit_for(bytes: f64) -> (f64, &'static str) {
    let units = [(1u64 << 40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")];
    let fitting = units.into_iter().find(|(size, _)| bytes.abs() >= *size as f64);
    fitting.map_or((1.0, "B"), |(size, name)| (size as f64, name))
}

/// `bytes` in the unit of `like`, without the unit's name.
pub fn size_like(bytes: f64, like: f64) -> String {
    let (unit, name) = unit_for(like);
    let decimals = match name {
        "B" => 0,
        "KiB" | "MiB" => 1,
        _ => 2,
    };
    format!("{:.decimals$}", bytes / unit)
}

pub fn size(bytes: u64) -> String {
    signed_size(bytes as f64)
}

pub fn signed_size(bytes: f64) -> String {
    format!("{} {}", size_like(bytes, bytes), unit_for(bytes).1)
}

/// With more than `decimals` where it would otherwise round up to 100%.
pub fn percent(share: f64, decimals: usize) -> String {
    let with = |decimals: usize| format!("{:.decimals$}%", 100.0 * share);
    let mut longer = (decimals..=6).map(with);
    longer.find(|text| share >= 1.0 || !text.starts_with("100")).unwrap_or_else(|| with(decimals))
}

/// `8019` as `8,019`.
pub fn count(number: usize) -> String {
    let mut digits = number.to_string();
    for place in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(place, ',');
    }
    digits
}

/// `1 cell` or `1,024 cells`.
pub fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn tokens(number: usize) -> String {
    counted(number, "token")
}

/// `a`, `a and b`, or `a, b and c`.
pub fn listed(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    match items.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}

/// A change as `88% less` or `5.0% more`, with enough decimals that it never reads as 0% or as
/// 100% less.
pub fn change(share: f64, decimals: usize) -> String {
    if share == 0.0 {
        return "no change".into();
    }
    let to_first_digit = (-(100.0 * share.abs()).log10()).ceil() as usize;
    let way = if share < 0.0 { "less" } else { "more" };
    format!("{} {way}", percent(share.abs(), decimals.max(to_first_digit.min(4))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_tell_binary_from_decimal() {
        assert_eq!(parse_size("20GiB").unwrap(), 20 * GIB);
        assert_eq!(parse_size(" 1.5 g").unwrap(), 3 * GIB / 2);
        assert_eq!(parse_size("20GB").unwrap(), 20_000_000_000);
        for bad in ["", "48", "-1G", "GiB", "1e30G", "2 gigs", "1é"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn lengths_are_lists_and_ranges() {
        assert_eq!(parse_lengths("2K, 512..1k:256,512").unwrap(), [512, 768, 1024, 2048]);
        for bad in ["", "0", "1..9", "9..1:1", "1..1000000:1", "1000000000", "x"] {
            assert!(parse_lengths(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn counts_are_grouped() {
        assert_eq!([count(999), count(8019), count(1234567)], ["999", "8,019", "1,234,567"]);
    }
}
