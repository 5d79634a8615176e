//! The digest that names and pages store.

/// The same in every release: 64 bits of SHA-256, in hex.
pub fn stable_digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    format!("{:016x}", hash.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes))
}
