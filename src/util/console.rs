//! Progress and advice, on stderr.

use std::io::Write;

/// A line that is not worth failing for.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
