//! Reasons to end before starting, with the Go sidecar's exit codes.

use std::io::Write;
use std::process::ExitCode;

#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    pub code: u8,
    pub message: String,
}

impl Exit {
    /// The answer to `--help` or `--version`.
    pub fn answer(message: String) -> Self {
        Self { code: 0, message }
    }

    /// A logging option, an address or a combination that cannot be served.
    pub(super) fn unsupported(message: impl Into<String>) -> Self {
        Self { code: 1, message: message.into() }
    }

    /// An unknown flag or a bad value.
    pub fn usage(message: impl Into<String>) -> Self {
        Self { code: 2, message: message.into() }
    }

    /// An unknown gate, a missing variable or an unusable API client.
    pub fn fatal(message: impl Into<String>) -> Self {
        Self { code: 255, message: message.into() }
    }

    pub fn report(self) -> ExitCode {
        let message = self.message.trim_end();
        // With the stream closed, the exit code is all that can still be said.
        let _ = match self.code {
            0 => writeln!(std::io::stdout(), "{message}"),
            _ => writeln!(std::io::stderr(), "error: {message}"),
        };
        ExitCode::from(self.code)
    }
}
