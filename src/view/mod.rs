//! What we keep of the cluster: records that can lead to work, and digests of the rest. Pure.

mod attachments;
mod claims;
mod classes;
mod nodes;
mod table;
mod volumes;
mod waiting;

pub use attachments::Attachments;
pub use claims::Row;
pub use nodes::Nodes;
pub use waiting::Waiting;

#[derive(Default)]
pub struct View {
    pub claims: claims::Claims,
    pub volumes: volumes::Volumes,
    pub classes: classes::Classes,
    pub attachments: Attachments,
    pub nodes: Nodes,
}
