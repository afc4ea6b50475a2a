//! A GGUF's own tokenizer, through llama.cpp's `llama-tokenize`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

pub const PROGRAM: &str = "llama-tokenize";

/// The program, its environment, and the model that it reads.
pub struct GgufTokenizer {
    pub program: PathBuf,
    pub env: BTreeMap<String, String>,
    pub model: PathBuf,
}

impl GgufTokenizer {
    fn run(&self, text: &str, flags: &[&str]) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        let mut command = Command::new(&self.program);
        command
            .envs(&self.env)
            .stdin(Stdio::null())
            .arg("-m")
            .arg(&self.model)
            .arg("-f")
            .arg(file.path());
        command.args(flags).args(["--log-disable", "--no-escape", "--no-parse-special"]);
        let output =
            command.output().with_context(|| format!("cannot run {}", self.program.display()))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{PROGRAM} failed ({}): {}",
            output.status,
            complaint.trim()
        );
        Ok(output.stdout)
    }

    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        let printed = self.run(text, &["--ids"])?;
        let ids =
            printed.split(|&byte| byte == b'\n').find_map(|it| serde_json::from_slice(it).ok());
        ids.with_context(|| {
            format!("{PROGRAM} gave no tokens: use build 9222 of llama.cpp, or a later one")
        })
    }

    /// For each token, the length of the text up to its end.
    pub fn ends(&self, text: &str) -> Result<Vec<usize>> {
        let (printed, mut end) = (self.run(text, &[])?, 0);
        let between = Regex::new(r"(?:^|'\n) *\d+ -> '")?;
        let pieces = between.split(printed.strip_suffix(b"'\n").unwrap_or(&printed)).skip(1);
        let ends = pieces.map(|piece| {
            // A tokenizer may add a first token, or a space before the first word.
            let rest = &text.as_bytes()[end..];
            let found =
                [piece, piece.trim_ascii_start()].into_iter().find(|it| rest.starts_with(it));
            end += found.map_or(0, <[u8]>::len);
            text.floor_char_boundary(end)
        });
        Ok(ends.collect())
    }
}
