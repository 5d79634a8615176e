//! Who may still read a source that is being deleted.

use crate::model::Meta;

/// Whether the claim came before the source's deletion, if there is one. A later claim neither reads the source
/// nor holds it, or a stream of new claims could keep it for ever.
pub fn may_outlast(claim: &Meta, source: &Meta) -> bool {
    source
        .deletion_timestamp
        .is_none_or(|deleted| claim.creation_timestamp.is_some_and(|created| created < deleted))
}

/// Without its finalizer, a deleting source can vanish in the middle of the copy.
pub fn is_readable(claim: &Meta, source: &Meta, finalizer: &str) -> bool {
    !source.is_deleting() || (source.has_finalizer(finalizer) && may_outlast(claim, source))
}
