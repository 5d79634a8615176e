//! Turns what happened into events: repeats raise a count, and a noisy object is throttled.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

use crate::cluster::backend::Event;
use crate::model::digest;
use crate::model::{Key, Reference};

const BURST: f64 = 25.0;
const SECONDS_PER_FURTHER_EVENT: f64 = 300.0;
/// From this many different messages on, they share one event.
const DISTINCT_MESSAGES: usize = 10;
const SECONDS_REMEMBERED: i64 = 600;
const HISTORIES_PER_GENERATION: usize = 2048;
const LONGEST_MESSAGE: usize = 4096;

pub struct Occurrence {
    pub about: Reference,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// In place of the sidecar's own name.
    pub component: Option<String>,
    pub at: Timestamp,
}

struct Series {
    message: u64,
    first: Timestamp,
    count: u32,
}

/// All that is known of one object and reason.
struct History {
    tokens: f64,
    last: Timestamp,
    series: Vec<Series>,
}

/// Holds digests only, and forgets the histories that have been quiet for longest.
#[derive(Default)]
pub struct Correlator {
    recent: BTreeMap<u64, History>,
    older: BTreeMap<u64, History>,
}

impl Correlator {
    /// `None` if the object has had its share of events.
    pub fn correlate(&mut self, occurrence: Occurrence, component: &str) -> Option<Event> {
        let Occurrence { about, is_warning, reason, mut message, at, .. } = occurrence;
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        let history = self.history(digest((&about.uid, &about.name, reason, is_warning)), at);
        let quiet = (at.as_second() - history.last.as_second()).max(0);
        history.tokens = (history.tokens + quiet as f64 / SECONDS_PER_FURTHER_EVENT).min(BURST);
        history.last = at;
        if quiet > SECONDS_REMEMBERED && history.series.len() == DISTINCT_MESSAGES {
            history.series.clear();
        }

        let digest = digest(&message);
        let index =
            history.series.iter().position(|series| series.message == digest).unwrap_or(history.series.len());
        let index = index.min(DISTINCT_MESSAGES - 1);
        if index == history.series.len() {
            history.series.reserve_exact(1);
            history.series.push(Series { message: digest, first: at, count: 0 });
        }
        if index == DISTINCT_MESSAGES - 1 {
            message.insert_str(0, "(combined from similar events): ");
        }
        let series = history.series.get_mut(index)?;
        // A new cause is always told, and there are only so many before they are combined.
        let is_news = series.count == 0;
        series.count = series.count.saturating_add(1);
        if history.tokens < 1.0 && !is_news {
            return None;
        }
        history.tokens = (history.tokens - 1.0).max(0.0);

        let stem = about.name.get(..about.name.floor_char_boundary(200))?.trim_end_matches(['.', '-']);
        let name = format!("{stem}.{:x}{:04x}", series.first.as_nanosecond(), series.message as u16);
        let namespace = if about.namespace.is_empty() { "default" } else { &about.namespace };
        let component = occurrence.component.unwrap_or_else(|| component.into());
        let (key, count, first) = (Key::new(namespace, name), series.count, series.first);
        Some(Event { key, about, is_warning, reason, message, component, count, first, last: at })
    }

    fn history(&mut self, key: u64, now: Timestamp) -> &mut History {
        if self.recent.len() >= HISTORIES_PER_GENERATION && !self.recent.contains_key(&key) {
            self.older = std::mem::take(&mut self.recent);
        }
        let fresh = History { tokens: BURST, last: now, series: Vec::new() };
        self.recent.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or(fresh))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn say(correlator: &mut Correlator, message: &str, second: i64) -> Option<Event> {
        let about = Reference { name: "data".into(), uid: "1".into(), ..Reference::default() };
        let at = Timestamp::from_second(second).unwrap();
        let occurrence =
            Occurrence { about, is_warning: true, reason: "R", message: message.into(), component: None, at };
        correlator.correlate(occurrence, "us")
    }

    #[test]
    fn repeats_count_up_and_are_throttled_but_news_is_not() {
        let mut correlator = Correlator::default();
        let sent: Vec<Event> = (0..40).filter_map(|second| say(&mut correlator, "same", second)).collect();
        assert_eq!((sent.len(), sent[24].count, &sent[24].key), (25, 25, &sent[0].key));
        assert_eq!(say(&mut correlator, "other", 41).unwrap().count, 1);
        assert_eq!(say(&mut correlator, "same", 400).unwrap().count, 41);
    }

    #[test]
    fn many_different_messages_share_one_event() {
        let mut correlator = Correlator::default();
        let sent: Vec<Event> = (0..12).filter_map(|n| say(&mut correlator, &format!("try {n}"), n)).collect();
        assert_eq!(sent[8].message, "try 8");
        assert_eq!(sent[11].message, "(combined from similar events): try 11");
        assert_eq!((sent[11].count, &sent[11].key), (3, &sent[9].key));
    }
}
