//! The programs and files that a test needs from outside.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The file that `variable` names. If it is not set, the test is announced as not run.
pub fn file_named_by(variable: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    match &path {
        Some(path) => assert!(path.is_file(), "{variable} is {}, which is not a file", path.display()),
        // Unlike `eprintln!`, this gets past the test runner's capture.
        None => {
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            _ = std::io::stderr()
                .write_all(format!("NOT RUN: {test}, since {variable} is not set\n").as_bytes());
        }
    }
    path
}
