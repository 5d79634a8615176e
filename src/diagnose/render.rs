//! A report as text for an 80-column terminal, or as JSON.

use super::report::{Finding, Fix, Report, Status, Verdict, Who};
use super::words::harmless;

const WIDTH: usize = 80;
const RED: u8 = 31;
const GREEN: u8 = 32;
const YELLOW: u8 = 33;
const CYAN: u8 = 36;

pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).unwrap_or_default() + "\n"
}

pub fn text(report: &Report, in_colour: bool) -> String {
    let paint = |text: String, word: &str, colour: u8| match in_colour {
        true => text.replacen(word, &format!("\x1b[1;{colour}m{word}\x1b[0m"), 1),
        false => text,
    };
    let (word, colour) = match report.verdict {
        Verdict::Fine => ("FINE", GREEN),
        Verdict::Fault => ("FAULT", RED),
        Verdict::Unknown => ("COULD NOT TELL", YELLOW),
    };
    let verdict = paint(format!("{word} ({})\n", report.reason), word, colour) + &fold("", &report.message);
    let column = report.evidence.iter().map(|each| each.check.len()).max().unwrap_or(0);
    let evidence = report.evidence.iter().map(|Finding { check, status, message, .. }| {
        let (word, colour) = match status {
            Status::Ok => ("OK", GREEN),
            Status::Warn => ("WARN", YELLOW),
            Status::Fail => ("FAIL", RED),
            Status::Skip => ("SKIP", CYAN),
        };
        paint(fold(&format!("  {word:4}  {check:column$}  "), message), word, colour)
    });
    let listing = report.listing.iter().map(|line| {
        let text = line.trim_start_matches(' ');
        fold(&line[..line.len() - text.len()], text)
    });
    let parts = [verdict, evidence.collect(), listing.collect(), report.fix.iter().map(fix).collect()];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<String>>().join("\n")
}

/// The command is neither folded nor indented, so that it can be pasted.
fn fix(Fix { who, advice, command }: &Fix) -> String {
    let who = match who {
        Who::Owner => "the claim's owner",
        Who::Administrator => "an administrator",
    };
    let lines = command.iter().flat_map(|command| [""].into_iter().chain(command.lines()));
    lines.fold(fold("", &format!("Fix, for {who}: {advice}")), |text, line| text + &harmless(line) + "\n")
}

/// Breaks at spaces only, so that names and paths stay whole.
fn fold(lead: &str, text: &str) -> String {
    let (mut folded, mut line) = (String::new(), lead.to_owned());
    for word in harmless(text).split_inclusive(' ') {
        let length = line.chars().count();
        if length > lead.len() && length + word.trim_end().chars().count() > WIDTH {
            folded = folded + line.trim_end() + "\n";
            line = " ".repeat(lead.len());
        }
        line.push_str(word);
    }
    folded + line.trim_end() + "\n"
}
