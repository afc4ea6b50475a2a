//! A model's files of weights with only their headers, for a dry run.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Repository, offline, put};
use crate::model::shards::{self, INDEX, SINGLE};

impl Repository {
    /// Writes each shard of the `snapshot` into `out` as its header and a hole, which takes no room.
    pub fn write_hollow_shards(&self, snapshot: &Path, out: &Path) -> Result<()> {
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
        let mut names = vec![SINGLE.to_owned()];
        if self.get(&commit, INDEX)? {
            names = shards::indexed_names(&snapshot.join(INDEX))?.into_iter().collect();
            fs::copy(snapshot.join(INDEX), out.join(INDEX))?;
        }
        for name in names {
            let header =
                self.header(&commit, &name).with_context(|| format!("the header of {name}"))?;
            let mut file = File::create(out.join(&name))?;
            file.write_all(&header)?;
            file.set_len(
                shards::length_from(&header)
                    .with_context(|| format!("the header of {name} is damaged"))?,
            )?;
        }
        Ok(())
    }

    fn header(&self, commit: &str, name: &str) -> Result<Vec<u8>> {
        let kept = self.headers(commit).join(name);
        let downloaded = self.shared.join("snapshots").join(commit).join(name);
        if let Ok(file) = File::open(downloaded).or_else(|_| File::open(&kept)) {
            return shards::header_of(file);
        }
        anyhow::ensure!(
            !offline() && !self.unreachable.get(),
            "it is not cached, and the hub is not at hand"
        );
        let header = shards::header_of(self.client.reader(&self.path(commit, name)))?;
        put(&kept, |new| fs::write(new, &header))?;
        Ok(header)
    }
}
