//! The CSI driver.

pub mod csi;
mod session;

pub use session::{CallError, Endpoint, Profile, Session};
