//! The subcommands that say what is wrong. Each gathers facts, decides in pure functions and prints a `Report`.

mod doctor;
mod drivers;
mod explain;
mod intents;
mod kubectl;
mod leases;
mod objects;
mod options;
mod reader;
mod rehearse;
mod render;
mod report;
mod traces;
mod words;

use std::process::ExitCode;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::cli::Exit;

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
