//! The API server: requests, watches, rights, events and the election.

mod backend;
mod error;

pub use backend::{Backend, Change, Edit, Event, Right, Scope};
pub use error::{ApiError, ApiResult, Fault};
