//! The command line: the sidecar's flags, and the subcommands that say what is wrong.
//!
//! Each subcommand gathers facts through `read`, decides in pure functions and prints a `report`.

mod doctor;
mod explain;
mod flags;
mod intents;
mod options;
mod read;
mod rehearse;
mod report;

use std::process::ExitCode;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

pub use self::flags::{Exit, parse};

/// Looks up an environment variable.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The subcommand that the first word names, if it names one.
pub fn command<'a>(args: &'a [String], env: Env<'a>) -> Option<LocalBoxFuture<'a, ExitCode>> {
    let (word, args) = args.split_first()?;
    let run: LocalBoxFuture<Result<ExitCode, Exit>> = match word.as_str() {
        "intents" => intents::run(args, env).boxed_local(),
        "rehearse" => rehearse::run(args, env).boxed_local(),
        "doctor" => doctor::run(args, env).boxed_local(),
        "explain" => explain::run(args, env).boxed_local(),
        _ => return None,
    };
    Some(run.map(|outcome| outcome.unwrap_or_else(Exit::report)).boxed_local())
}
