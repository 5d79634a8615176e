//! The API server: requests, watches, rights, events and the election.

mod api;
mod backend;
mod client;
pub mod election;
mod error;
pub mod events;
pub mod lease_names;
pub mod needs;
pub mod permissions;
pub mod status;
pub mod watcher;

pub use api::Api;
#[cfg(test)]
pub use backend::Event;
pub use backend::{Backend, Change, Edit, Permission, Scope};
pub use client::{Client, group_path, resource_path};
pub use error::{ApiError, ApiResult, ErrorKind};
