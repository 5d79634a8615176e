//! Checks the logging flags.

use super::exit::Exit;
use super::flags::LogFlags;
use crate::model::config::Logging;

pub fn resolve(flags: &LogFlags, notices: &mut Vec<String>) -> Result<Logging, Exit> {
    let json = match flags.logging_format.as_str() {
        "text" => false,
        "json" => true,
        other => {
            return Err(Exit::unsupported(format!("--logging-format must be text or json, not {other:?}")));
        }
    };
    let by_file = flags.vmodule.concat();
    if json && !by_file.is_empty() {
        return Err(Exit::unsupported("--vmodule works only with --logging-format=text"));
    }
    let alpha_options = [
        ("--log-text-split-stream", flags.log_text_split_stream),
        ("--log-json-split-stream", flags.log_json_split_stream),
        ("--log-text-info-buffer-size", flags.log_text_info_buffer_size != 0.0),
        ("--log-json-info-buffer-size", flags.log_json_info_buffer_size != 0.0),
    ];
    if let Some((flag, _)) = alpha_options.iter().find(|(_, set)| *set) {
        return Err(Exit::unsupported(format!("{flag} is not supported: logs go to stderr, unbuffered")));
    }
    if let Some(frequency) = flags.log_flush_frequency {
        if frequency.0 <= 0 {
            return Err(Exit::unsupported("--log-flush-frequency must be greater than zero"));
        }
        notices.push("--log-flush-frequency has no effect: each line is written at once".into());
    }
    Ok(Logging { verbosity: flags.v, by_file, json })
}
