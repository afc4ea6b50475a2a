//! Ctrl-C as a flag, so that a command can stop its children and leave its files in order.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register(signal, REQUESTED.clone())?;
    }
    // A file-size limit then fails the write, as a full disk does, and does not end the process.
    flag::register(SIGXFSZ, Arc::default())?;
    Ok(())
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

/// The error of work that Ctrl-C cut short.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;
