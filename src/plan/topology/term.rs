//! Topology terms and their order.

use std::rc::Rc;

use crate::model::Map;

/// Pairs of key and value, sorted by key: one CSI `Topology`.
pub type Term = Box<[(String, String)]>;
pub type Terms = Rc<[Term]>;

pub fn term_of(segment: &Map) -> Term {
    segment.iter().map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Shorter terms first, then pair by pair, without duplicates.
pub fn sorted(mut terms: Vec<Term>) -> Terms {
    terms.sort_unstable_by(|one, other| (one.len(), one).cmp(&(other.len(), other)));
    terms.dedup();
    terms.into()
}

/// Whether the place `narrow` lies within `wide`.
pub fn covers(wide: &Term, narrow: &Term) -> bool {
    wide.iter().all(|pair| narrow.contains(pair))
}

pub fn describe(term: &Term) -> String {
    let pairs: Vec<_> = term.iter().map(|(key, value)| format!("{key}={value}")).collect();
    format!("{{{}}}", pairs.join(", "))
}
