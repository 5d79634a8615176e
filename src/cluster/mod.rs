//! The API server: requests, watches, rights, events and the election.

mod backend;
mod client;
mod error;

pub use backend::{Backend, Change, Edit, Event, Right, Scope};
pub use client::{Client, api_path, resource_path};
pub use error::{ApiError, ApiResult, Fault};
