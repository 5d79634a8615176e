//! What we keep of the cluster: records that can lead to work, and digests of the rest. Pure.

mod attachments;
mod claims;
mod classes;
mod nodes;
mod table;
mod volumes;

pub use attachments::Attachments;
pub use claims::CachedClaim;
pub use nodes::Nodes;

#[derive(Default)]
pub struct Cache {
    pub claims: claims::Claims,
    pub volumes: volumes::Volumes,
    pub classes: classes::Classes,
    pub attachments: Attachments,
    pub nodes: Nodes,
}
