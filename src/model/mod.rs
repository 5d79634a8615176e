//! Slim records of Kubernetes objects: only the fields that we read or write.
//!
//! The kinds that come in long lists decode from both JSON and Kubernetes' protobuf encoding; their tags are
//! the field numbers of Kubernetes' own messages. Every field is optional and no enum is closed, so that one
//! odd object cannot fail a list. A record loses fields, so none is ever sent back in an update.

mod capacity;
mod claim;
mod digest;
mod in_tree;
mod kind;
mod meta;
pub mod names;
mod secret;
mod snapshot;
mod storage;
mod volume;

pub use capacity::*;
pub use claim::*;
pub use digest::stable_digest;
pub use in_tree::*;
pub use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
pub use kind::*;
pub use meta::*;
pub use secret::*;
pub use snapshot::*;
pub use storage::*;
pub use volume::*;
