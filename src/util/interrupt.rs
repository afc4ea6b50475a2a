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

/// At SIGTERM, runs `clean_up` in a thread of its own, and then lets the signal end the process.
#[cfg(feature = "mlx")]
pub fn before_termination(clean_up: fn()) -> Result<()> {
    let (mut signalled, writer) = std::os::unix::net::UnixStream::pair()?;
    signal_hook::low_level::pipe::register(SIGTERM, writer)?;
    std::thread::spawn(move || {
        std::io::Read::read_exact(&mut signalled, &mut [0])?;
        clean_up();
        signal_hook::low_level::emulate_default_handler(SIGTERM)
    });
    Ok(())
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

/// The error of work that Ctrl-C cut short.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;
