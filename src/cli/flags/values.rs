//! Flag values as Go spells them.

use crate::model::config::{JournalMode, RecoveredVolumes};
use crate::model::syntax;

const UNITS: [(&str, i128); 8] = [
    ("ns", 1),
    ("us", 1_000),
    ("\u{b5}s", 1_000),
    ("\u{3bc}s", 1_000),
    ("ms", 1_000_000),
    ("s", 1_000_000_000),
    ("m", 60_000_000_000),
    ("h", 3_600_000_000_000),
];

/// Further digits are worth less than a nanosecond in every unit.
const FRACTION_DIGITS: usize = 20;

/// A duration that may be negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nanos(pub i64);

/// The items of one comma-separated value.
pub type Pairs<T> = Vec<(String, T)>;

type Parsed<T> = Result<T, &'static str>;

pub fn boolean(text: &str) -> Parsed<bool> {
    syntax::boolean(text).ok_or("expected true or false")
}

pub fn duration(text: &str) -> Parsed<Nanos> {
    const MALFORMED: &str = "expected numbers with units (ns, us, ms, s, m, h), such as 10s or 1m30s";
    const TOO_LONG: &str = "a duration cannot exceed 2562047h";
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let (sign, mut rest) = split_sign(text);
    match rest {
        "" => return Err(MALFORMED),
        "0" => return Ok(Nanos(0)),
        _ => {}
    }
    let mut total: i64 = 0;
    while !rest.is_empty() {
        let (number, after_number) = split_while(rest, in_number);
        let (unit, after_unit) = split_while(after_number, |c| !in_number(c));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or(MALFORMED)?;
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return Err(MALFORMED);
        }
        let term = scaled(whole, fraction, *scale).ok_or(TOO_LONG)?;
        total = i64::try_from(i128::from(total) + sign * term).map_err(|_| TOO_LONG)?;
        rest = after_unit;
    }
    Ok(Nanos(total))
}

/// `whole.fraction` times `scale`, rounded down. Both parts hold digits only.
fn scaled(whole: &str, fraction: &str, scale: i128) -> Option<i128> {
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().ok()? };
    let digits = fraction.bytes().take(FRACTION_DIGITS).map(|digit| i128::from(digit - b'0'));
    let (above, below) = digits.fold((0, 1), |(above, below), digit| (above * 10 + digit, below * 10));
    Some(i128::from(whole) * scale + above * scale / below)
}

pub fn integer(text: &str) -> Parsed<i64> {
    let (sign, digits) = split_sign(text);
    let value = magnitude(digits).and_then(|value| i64::try_from(sign * i128::from(value)).ok());
    value.ok_or("expected a whole number that fits in 64 bits")
}

pub fn count(text: &str) -> Parsed<u64> {
    magnitude(text).ok_or("expected a whole number without a sign that fits in 64 bits")
}

/// An integer literal of Go: a prefix or a leading zero picks the base, and `_` may separate digits.
fn magnitude(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find_map(|(prefix, radix)| {
        let digits = text.strip_prefix(prefix)?;
        Some((digits.strip_prefix('_').unwrap_or(digits), radix))
    });
    let (digits, radix) = prefixed.unwrap_or((&text, if text.starts_with('0') { 8 } else { 10 }));
    let well_formed = digits.split('_').all(|run| !run.is_empty() && run.chars().all(|c| c.is_digit(radix)));
    u64::from_str_radix(&digits.replace('_', ""), radix).ok().filter(|_| well_formed)
}

pub fn rate(text: &str) -> Parsed<f64> {
    text.replace('_', "").parse().ok().filter(|rate: &f64| !rate.is_nan()).ok_or("expected a number")
}

pub fn verbosity(text: &str) -> Parsed<u32> {
    text.parse().map_err(|_| "expected a level of 0 or more")
}

pub fn journal_mode(text: &str) -> Parsed<JournalMode> {
    match text {
        "auto" => Ok(JournalMode::Auto),
        "required" => Ok(JournalMode::Required),
        "off" => Ok(JournalMode::Off),
        _ => Err("expected auto, required or off"),
    }
}

pub fn recovered_volumes(text: &str) -> Parsed<RecoveredVolumes> {
    match text {
        "auto" => Ok(RecoveredVolumes::Auto),
        "retain" => Ok(RecoveredVolumes::Retain),
        _ => Err("expected auto or retain"),
    }
}

pub fn file_levels(text: &str) -> Parsed<Pairs<u32>> {
    let item = |item: &str| match item.split_once('=') {
        Some((pattern, level)) if !pattern.is_empty() => Ok((pattern.to_owned(), verbosity(level)?)),
        _ => Err("expected PATTERN=LEVEL, separated by commas"),
    };
    text.split(',').filter(|item| !item.is_empty()).map(item).collect()
}

pub fn gates(text: &str) -> Result<Pairs<bool>, String> {
    let item = |item: &str| {
        let gate = item
            .split_once('=')
            .and_then(|(name, on)| Some((name.trim().to_owned(), boolean(on.trim()).ok()?)));
        gate.ok_or_else(|| format!("{item:?} is not NAME=true or NAME=false"))
    };
    text.split(',').filter(|item| !item.trim().is_empty()).map(item).collect()
}

pub fn labels(text: &str) -> Parsed<Pairs<String>> {
    let item = |item: &str| match item.split_once(':') {
        Some((key, value)) if !value.contains(':') => Ok((key.to_owned(), value.to_owned())),
        _ => Err("expected KEY:VALUE, separated by commas"),
    };
    text.split(',').map(item).collect()
}

/// The number in a size such as `64Ki`. Only whether it is zero matters, so the suffix is not applied.
pub fn size_mantissa(text: &str) -> Parsed<f64> {
    let suffixes = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "m", "k", "M", "G", "T", "P", "E"];
    let number = suffixes.iter().find_map(|suffix| text.strip_suffix(suffix)).unwrap_or(text);
    rate(number).map_err(|_| "expected a size, such as 0 or 64Ki")
}

fn split_sign(text: &str) -> (i128, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}
