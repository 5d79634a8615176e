//! The walk from a claim to its PV. The first blocker on the way is the verdict.

use super::state::ClusterState;
use super::{class, consumer, progress, request};
use crate::cli::read::drivers::driver_for;
use crate::cli::report::kubectl;
use crate::cli::report::words::age;
use crate::cli::report::{Finding, Report, Who};
use crate::model::{Claim, Meta};

pub fn judge(claim: &Claim, cluster: &ClusterState) -> Report {
    if let Some(verdict) = not_waiting(claim, cluster) {
        return Report::of(progress::unconfirmed(claim, cluster).collect(), verdict);
    }
    let waited = cluster.now.as_second() - claim.metadata.creation_timestamp.map_or(0, |time| time.seconds);
    let message = format!("{} has been pending for {}", claim.metadata.key(), age(waited));
    let mut evidence = vec![Finding::ok("claim", "Pending", message)];
    let inputs = cluster.inputs.get(&claim.metadata.uid);
    if !claim.is_unbound() {
        let verdict = inputs.and_then(|inputs| progress::binding(claim, inputs, waited));
        return Report::of(evidence, verdict.unwrap_or_else(|| progress::missing_volume(claim)));
    }

    let class = class::class(claim, cluster);
    evidence.push(class.clone());
    let provisioner = cluster.provisioner_of(claim);
    if provisioner.is_none() && cluster.classes.is_ok() || claim.class_name().is_empty() {
        return Report::of(evidence, class);
    }
    let is_static = provisioner == Some(class::NO_PROVISIONER);
    if let Some(provisioner) = provisioner.filter(|_| !is_static) {
        evidence.push(class::provisioner(claim, provisioner, cluster));
        match cluster.sidecar_of(claim) {
            Some(Ok(sidecar)) => evidence.extend(sidecar.findings()),
            Some(Err(error)) => evidence.push(Finding::unread("lease", "Leases", error)),
            None => {}
        }
    }
    if let Some(verdict) = consumer::awaited(claim, cluster) {
        evidence.push(verdict.clone());
        return Report::of(evidence, verdict);
    }
    if is_static {
        return Report::of(evidence, class::static_only(claim));
    }

    if let Some(driver) = provisioner.map(driver_for) {
        evidence.extend(consumer::node(claim, driver, cluster));
        evidence.extend(request::findings(claim, driver, cluster));
    }
    if let Some(binding) = inputs.and_then(|inputs| progress::binding(claim, inputs, waited)) {
        return Report::of(evidence, binding);
    }
    evidence.extend(progress::intents(claim, cluster));
    evidence.push(progress::last_error(claim, cluster));
    Report::of(evidence, progress::without_blocker(claim, cluster))
}

/// The verdict on a claim that is not waiting for a volume.
fn not_waiting(claim: &Claim, cluster: &ClusterState) -> Option<Finding> {
    let (Meta { deletion_timestamp, finalizers, .. }, key) = (&claim.metadata, claim.metadata.key());
    let volume = &claim.spec.volume_name;
    if let Some(since) = deletion_timestamp {
        let (since, finalizers) = (age(cluster.now.as_second() - since.seconds), finalizers.join(", "));
        let message = format!("{key} was deleted {since} ago, and is held by {finalizers}");
        let advice =
            "a claim stays while a pod uses it (see \"Used By\") or a clone or snapshot is made of it.";
        return Some(Finding::fail("claim", "ClaimTerminating", message).fix(
            Who::Owner,
            advice,
            kubectl::describe_claim(claim),
        ));
    }
    match claim.status.phase.as_str() {
        "Bound" => Some(Finding::ok("claim", "Bound", format!("{key} is bound to the PV {volume}"))),
        "Lost" => {
            let message = format!("{key} has lost its PV {volume}, which is gone or bound to another claim");
            let advice = "restore the PV, with the same name and volume handle.";
            Some(Finding::fail("claim", "ClaimLost", message).fix(Who::Administrator, advice, None))
        }
        _ => None,
    }
}
