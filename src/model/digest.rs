//! Digests: one for memory, and one for what names and pages store.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Stands for a value in memory. It may differ between builds, so it is never stored.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The same in every release: 64 bits of SHA-256, in hex.
pub fn stable_digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    format!("{:016x}", hash.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes))
}
