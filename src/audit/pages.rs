//! The pages that another version rendered, which cannot be rendered again to the byte.
//!
//! They are held against that version's own summary, which has been held against the samples. A
//! page is read only as a run of figures, so no change of layout can matter.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use crate::analysis::Verdict;
use crate::archive::checksums::Sums;
use crate::archive::{Archive, SUMMARY};
use crate::report::{Rendered, csv, verdict_line};
use crate::util::units::{percent, signed_size};

const PAGES: [&str; 2] = ["report.md", "report.html"];
/// A size or a share, without its sign.
const FIGURE: &str = r"[0-9]+(\.[0-9]+)?( ([KMGT]i)?B\b|%)";
/// The figures whose change from one cell to another a page may give.
const COMPARED: [&str; 4] =
    ["process_peak_bytes", "work_peak_bytes", "device_peak_bytes", "above_bytes"];

/// `today` are the pages as this version renders them.
pub fn check(
    archive: &Archive,
    summary: &Value,
    today: &Rendered,
    sums: &Sums,
) -> Result<Vec<String>> {
    let read =
        |name: &str| archive.read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let figure = Regex::new(FIGURE)?;
    let figures_in =
        |text: &str| figure.find_iter(text).map(|it| it.as_str().to_owned()).collect::<Vec<_>>();
    let mut known = figures_of(summary);
    let own = today.iter().filter(|(name, _)| PAGES.contains(&name.as_str()));
    let mut own_text: String = own.map(|(_, text)| text.as_str()).collect();
    today
        .iter()
        .filter(|(name, _)| name.ends_with(".svg"))
        .for_each(|(_, svg)| own_text = own_text.replace(svg, ""));
    known
        .extend(figures_in(&format!("{own_text} {} {}", summary["failures"], summary["warnings"])));

    let mut findings = Vec::new();
    let mut texts = vec![(SUMMARY, summary["finding"].to_string())];
    for name in PAGES {
        let mut page = read(name).unwrap_or_default();
        // Every version puts the same plots in the HTML page and beside it.
        for plot in sums
            .keys()
            .filter(|plot| name == PAGES[1] && plot.ends_with(".svg") && !plot.contains('/'))
        {
            match read(plot).filter(|svg| page.contains(svg)) {
                Some(svg) => page = page.replace(&svg, ""),
                None => findings.push(format!("{plot} is not the plot that {name} shows")),
            }
        }
        if page.contains(&verdict_line(Verdict::Pass))
            != (summary["verdict"] == Verdict::Pass.name())
        {
            findings.push(format!(
                "{name}: its verdict is not the summary's, which is {}",
                summary["verdict"]
            ));
        }
        let mut shown = figures_in(&page).into_iter();
        let peaks = cells(summary)
            .filter_map(|cell| cell["process_peak_bytes"]["median"].as_f64())
            .map(signed_size);
        if let Some(peak) = peaks.into_iter().find(|peak| !shown.any(|it| it == *peak)) {
            findings.push(format!(
                "{name}: it does not give the cells' peaks in their order, from {peak} on"
            ));
        }
        texts.push((name, page));
    }
    for (name, text) in texts {
        let foreign = figures_in(&text).into_iter().filter(|it| !known.contains(it));
        findings.extend(foreign.map(|it| format!("{name}: {it} is no figure of the samples")));
    }
    findings.extend(of_csv(&read(csv::FILE).unwrap_or_default(), summary));
    Ok(findings)
}

fn cells(summary: &Value) -> impl Iterator<Item = &Value> {
    summary["cells"].as_array().into_iter().flatten()
}

/// Each of its numbers as a size and as a share, and each change between two cells of one length.
fn figures_of(summary: &Value) -> HashSet<String> {
    let (mut numbers, mut unread) = (Vec::new(), vec![summary]);
    while let Some(value) = unread.pop() {
        numbers.extend(value.as_f64());
        unread.extend(value.as_array().into_iter().flatten());
        unread.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
    }
    for (from, key) in cells(summary).flat_map(|cell| COMPARED.map(|key| (cell, key))) {
        let others = cells(summary).filter(|to| to["tokens"] == from["tokens"]);
        let pairs =
            others.filter_map(|to| from[key]["median"].as_f64().zip(to[key]["median"].as_f64()));
        numbers.extend(pairs.flat_map(|(from, to)| [to - from, (to - from) / from]));
    }
    let traced = summary["explanation"]["cells"].as_array().into_iter().flatten();
    numbers.extend(traced.filter_map(|it| {
        Some(it["unaccounted_bytes"].as_f64()? / it["measured_bytes"].as_f64()?.max(1.0))
    }));
    let as_shown = |number: f64| {
        (0..=6).map(move |decimals| percent(number, decimals)).chain([signed_size(number)])
    };
    numbers.into_iter().map(f64::abs).flat_map(as_shown).collect()
}

fn of_csv(text: &str, summary: &Value) -> Vec<String> {
    let mut reader = ::csv::Reader::from_reader(text.trim_start_matches('\u{feff}').as_bytes());
    let stored: Vec<BTreeMap<String, String>> =
        reader.deserialize().filter_map(Result::ok).collect();
    let cells = csv::rows(summary);
    if stored.len() != cells.len() {
        return vec![format!(
            "{}: it has {} rows, but there are {} cells",
            csv::FILE,
            stored.len(),
            cells.len()
        )];
    }
    let mut findings = Vec::new();
    for (number, (row, cell)) in (1..).zip(stored.iter().zip(&cells)) {
        let differs = |path: &String| {
            row.get(&path.replace('/', "_")).is_some_and(|it| *it != csv::field(cell, path))
        };
        let wrong = csv::paths().into_iter().filter(differs);
        findings
            .extend(wrong.map(|path| {
                format!("{}: in row {number}, {path} is not the summary's", csv::FILE)
            }));
    }
    findings
}
