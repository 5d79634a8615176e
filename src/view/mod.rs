//! What we keep of the cluster: records that can lead to work, and digests of the rest. Pure.

mod attachments;
mod claims;
mod nodes;
mod table;
mod volumes;

pub use attachments::Attachments;
pub use claims::{ClaimChange, Claims, Waiting};
pub use nodes::Nodes;
pub use table::Table;
pub use volumes::Volumes;
