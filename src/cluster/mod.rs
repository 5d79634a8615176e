//! The API server: requests, watches, rights, events and the election.

mod api;
mod backend;
mod client;
pub mod election;
mod error;
pub mod events;
pub mod feed;
pub mod lease_names;
pub mod needs;
pub mod rights;
pub mod status;

pub use api::Api;
pub use backend::{Backend, Edit, Right, Scope};
#[cfg(test)]
pub use backend::{Change, Event};
pub use client::{Client, group_path, resource_path};
pub use error::{ApiError, ApiResult, Fault};
