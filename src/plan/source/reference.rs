//! The two fields in which a claim can name its source.

use crate::model::{Claim, Key};

pub const CLAIM_KIND: &str = "PersistentVolumeClaim";
pub const SNAPSHOT_KIND: &str = "VolumeSnapshot";

pub struct Named<'a> {
    pub group: &'a str,
    pub kind: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    /// The reference spells out a namespace, even if it is the claim's own.
    pub has_namespace: bool,
}

impl Named<'_> {
    pub fn key(&self) -> Key {
        Key::new(self.namespace, self.name)
    }
}

/// `dataSource`, then `dataSourceRef`. The first is the one to provision from.
pub fn all(claim: &Claim) -> impl Iterator<Item = Named<'_>> {
    let fields = [(&claim.spec.data_source, false), (&claim.spec.data_source_ref, true)];
    fields.into_iter().filter_map(|(field, may_cross)| {
        let field = field.as_deref()?;
        let has_namespace = may_cross && !field.namespace.is_empty();
        let namespace = if has_namespace { &field.namespace } else { &claim.metadata.namespace };
        Some(Named {
            group: &field.api_group,
            kind: &field.kind,
            namespace,
            name: &field.name,
            has_namespace,
        })
    })
}

/// The claim's source, if it lies in another namespace.
pub fn foreign(claim: &Claim) -> Option<Named<'_>> {
    all(claim).next().filter(|named| named.namespace != claim.metadata.namespace)
}

/// The namespace in which a ReferenceGrant must allow this claim, if it needs one.
pub fn foreign_namespace(claim: &Claim) -> Option<&str> {
    foreign(claim).map(|named| named.namespace)
}
