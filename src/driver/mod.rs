//! The CSI driver.

mod channel;
mod codec;
mod connection;
mod handshake;
mod metrics;
mod reconnect;
mod socket;
#[cfg(test)]
mod tests;
mod witness;

pub use connection::{Connection, Endpoint};
pub use reconnect::Driver;
pub use socket::Socket;
