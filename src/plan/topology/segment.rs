//! Topology segments, their order, and which of them a claim without a node prefers.

use std::rc::Rc;

use crate::model::Map;
use crate::model::syntax::is_digits;

/// Pairs of key and value, sorted by key: one CSI `Topology`.
pub type Segment = Rc<[(String, String)]>;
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

/// Where among `count` segments this claim's preference starts. It spreads claims over the zones, so that a
/// StatefulSet's replicas land in different ones and the claims of one replica in the same.
pub fn first_choice(claim_name: &str, count: usize) -> usize {
    let (stem, ordinal) = stem_and_ordinal(claim_name).unwrap_or((claim_name, 0));
    (fnv1(stem).wrapping_add(ordinal) as usize).checked_rem(count).unwrap_or(0)
}

fn stem_and_ordinal(name: &str) -> Option<(&str, u32)> {
    let (rest, ordinal) = name.rsplit_once('-').filter(|(_, ordinal)| is_digits(ordinal))?;
    Some((rest.rsplit('-').next()?, ordinal.parse().ok()?))
}

fn fnv1(text: &str) -> u32 {
    text.bytes().fold(2_166_136_261, |hash: u32, byte| hash.wrapping_mul(16_777_619) ^ u32::from(byte))
}
