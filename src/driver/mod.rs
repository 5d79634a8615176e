//! The CSI driver.

mod channel;
mod codec;
pub mod csi;
mod handshake;
mod link;
mod metrics;
mod redact;
mod session;
mod socket;
#[cfg(test)]
mod tests;
mod witness;

pub use link::Link;
pub use session::{CallError, Endpoint, Profile, Session};
pub use socket::Socket;
