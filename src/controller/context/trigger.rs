//! What queued work can wait for. A number is the digest of a name; a collision only wakes work early.

use crate::model::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    /// The feed of this kind has been listed, has become current, or is in trouble.
    Watcher(Kind),
    Class(u64),
    /// The Node or CSINode of this name.
    Node(u64),
    AnyNode,
    /// The annotations of the claim with this UID.
    Annotations(u64),
    /// The claim with this key is bound, and so can be cloned.
    Bound(u64),
    /// The source with this key has lost a reader.
    Readers(u64),
    VolumeDeleted(u64),
    Detached(u64),
    /// An intent for the volume of this name has left the journal.
    Settled(u64),
    DriverConnected,
    Permissions,
    /// The journal has come into use, or gone out of it.
    Journal,
}
