//! The Go sidecar's flags and variables in, one checked [`Config`] out.

pub mod diagnose;
mod election;
mod exit;
mod flags;
mod gates;
mod limits;
mod logging;
mod settings;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

pub use exit::Exit;

use crate::model::config::Config;

const ACCOUNT_NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// What the process knows besides its arguments.
struct Host<'a> {
    program: String,
    env: &'a dyn Fn(&str) -> Option<String>,
    account_namespace: Option<String>,
}

impl Host<'_> {
    /// An empty variable counts as unset.
    fn variable(&self, name: &str) -> Option<String> {
        (self.env)(name).filter(|value| !value.is_empty())
    }

    /// The message opens with the Go sidecar's words, which people search for.
    fn required(&self, name: &str, flag: &str) -> Result<String, Exit> {
        let missing = || {
            Exit::fatal(format!(
                "need {name} env variable: the {name} environment variable must be set with {flag}"
            ))
        };
        self.variable(name).ok_or_else(missing)
    }
}

/// Reads the sidecar's arguments, which do not include the program's name.
pub fn parse(args: &[String], env: &dyn Fn(&str) -> Option<String>) -> Result<Config, Exit> {
    let program = std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned();
    let account_namespace = std::fs::read_to_string(ACCOUNT_NAMESPACE_FILE).ok();
    settings::resolve(&syntax::read(args)?, &Host { program, env, account_namespace })
}
