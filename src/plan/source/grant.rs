//! ReferenceGrants, by which a namespace lets another read its sources.

use super::reference::{self, CLAIM_KIND};
use crate::model::{Claim, Grant, GrantParty};

pub fn check_grants(claim: &Claim, grants: &[Grant]) -> Result<(), String> {
    let Some(source) = reference::foreign(claim) else { return Ok(()) };
    let is_claim = |from: &GrantParty| {
        from.group.is_empty() && from.kind == CLAIM_KIND && from.namespace == claim.metadata.namespace
    };
    let is_source = |to: &GrantParty| {
        to.group == source.group && to.kind == source.kind && (to.name.is_empty() || to.name == source.name)
    };
    let allows = |grant: &Grant| {
        grant.metadata.namespace == source.namespace
            && grant.spec.from.iter().any(is_claim)
            && grant.spec.to.iter().any(is_source)
    };
    if grants.iter().any(allows) {
        return Ok(());
    }
    Err(format!(
        "accessing {} of {} dataSource from {} isn't allowed: namespace {} needs a ReferenceGrant from {CLAIM_KIND} \
         in {} to that source",
        source.key(),
        source.kind,
        claim.metadata.key(),
        source.namespace,
        claim.metadata.namespace
    ))
}
