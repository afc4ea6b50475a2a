//! Units, files, git and other helpers that know nothing of the product.

pub mod console;
pub mod embedded;
pub mod files;
pub mod git;
pub mod interrupt;
pub mod law;
pub mod limits;
pub mod spelling;
pub mod units;
