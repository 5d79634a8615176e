//! The command line: the sidecar's flags, and the subcommands.

pub mod diagnose;
mod flags;

pub use flags::{Exit, parse};
