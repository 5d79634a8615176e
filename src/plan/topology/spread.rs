//! Spreads claims without a node over the zones, so that a StatefulSet's replicas land in different ones
//! and the claims of one replica in the same.

use crate::model::syntax::is_digits;

/// Where among `count` terms this claim's preference starts.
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
