//! Topology terms and their order.

use std::rc::Rc;

use crate::model::Map;

/// Pairs of key and value, sorted by key: one CSI `Topology`.
pub type Segment = Box<[(String, String)]>;
pub type Segments = Rc<[Segment]>;

pub fn term_of(segment: &Map) -> Segment {
    segment.iter().map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Shorter terms first, then pair by pair, without duplicates.
pub fn sorted(mut terms: Vec<Segment>) -> Segments {
    terms.sort_unstable_by(|one, other| (one.len(), one).cmp(&(other.len(), other)));
    terms.dedup();
    terms.into()
}

/// Whether the place `narrow` lies within `wide`.
pub fn covers(wide: &Segment, narrow: &Segment) -> bool {
    wide.iter().all(|pair| narrow.contains(pair))
}

pub fn describe(term: &Segment) -> String {
    let pairs: Vec<_> = term.iter().map(|(key, value)| format!("{key}={value}")).collect();
    format!("{{{}}}", pairs.join(", "))
}
