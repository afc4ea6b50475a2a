//! Starting processes and servers under a watchdog, and reading their memory.

pub mod launch;
pub mod probe;
