//! How far a claim has got once nothing stands in its way: its intent, the last error, and its PV.

use super::consumer::pods_of;
use super::inputs::Inputs;
use super::state::ClusterState;
use crate::cli::intents::{REFUSED, SUPERSEDED};
use crate::cli::read::sidecar::SidecarLeases;
use crate::cli::report::kubectl;
use crate::cli::report::kubectl::quoted;
use crate::cli::report::words::age;
use crate::cli::report::{Finding, Who};
use crate::journal::page::{IntentStatus, Record};
use crate::journal::unconfirmed::Unconfirmed;
use crate::model::{Claim, Key, Kind, Reason};

/// In seconds. A controller that works has said or done something by then.
pub const GRACE: i64 = 60;

/// Empty if the journal has none for the claim, or if there is no journal to be seen.
pub fn intents(claim: &Claim, cluster: &ClusterState) -> Vec<Finding> {
    let sidecar = cluster.sidecar_of(claim).and_then(|sidecar| sidecar.as_ref().ok());
    let place = sidecar.map(|sidecar| format!(" -n {}", quoted(&sidecar.namespace))).unwrap_or_default();
    let of_record = |Record { intent, status, opened, .. }: &Record| {
        let (volume, since) = (&intent.volume, age(cluster.now.as_second().saturating_sub(*opened)));
        let request = format!("the request for {volume}");
        Some(match status {
            IntentStatus { unconfirmed: Some(_), .. } => return None,
            IntentStatus { superseded: true, .. } => Finding::warn(
                "intent",
                "IntentSuperseded",
                format!("{request} of {since} ago is superseded: {SUPERSEDED}"),
            ),
            IntentStatus { refused: true, .. } => Finding::warn(
                "intent",
                "IntentRefused",
                format!("{request} of {since} ago was refused: {REFUSED}"),
            ),
            IntentStatus { parked: Some(cause), .. } => {
                let (advice, words) = match status.may_crash_driver() {
                    true => (
                        "mend or upgrade the driver, then send the request again:",
                        format!(" retry {}", quoted(volume)),
                    ),
                    false => (
                        "it resumes once that cause is gone. `intents forget` drops it, and may leak the volume.",
                        String::new(),
                    ),
                };
                let finding =
                    Finding::fail("intent", Reason::Parked.code(), format!("{request} is parked: {cause}"));
                finding.fix(Who::Administrator, advice, format!("csi-provisioner intents{words}{place}"))
            }
            _ => Finding::ok(
                "intent",
                "IntentOpen",
                format!("{request} has been open for {since}, and is repeated until answered"),
            ),
        })
    };
    cluster.intents_of(claim).filter_map(of_record).chain(unconfirmed(claim, cluster)).collect()
}

pub fn unconfirmed(claim: &Claim, cluster: &ClusterState) -> impl Iterator<Item = Finding> {
    cluster.unconfirmed.iter().filter(|each| each.claim_uid == claim.metadata.uid).map(
        |Unconfirmed { volume, cause, .. }| {
            let message = format!("the volume {volume} of an earlier request may be orphaned: {cause}");
            Finding::warn("intent", Reason::Unconfirmed.code(), message)
        },
    )
}

pub fn last_error(claim: &Claim, cluster: &ClusterState) -> Finding {
    if let Err(error) = &cluster.events {
        return Finding::unread("events", "events", error).vital();
    }
    let Some(last) = cluster
        .events_on(claim)
        .find(|each| each.is_warning && each.reason == Reason::DriverError.event(Kind::Claim))
    else {
        return Finding::ok(
            "events",
            "NoErrorReported",
            "none tells of a failure (they expire, usually in an hour)",
        );
    };
    let (reason, advice) = match &last.message {
        text if text.contains("code = DeadlineExceeded") => {
            ("DriverTimeout", "read the driver's log. If it is only slow, raise the sidecar's --timeout.")
        }
        text if text.contains("rpc error") => {
            (Reason::DriverError.code(), "the driver refused; its log may say more.")
        }
        _ => (
            "ProvisioningFailed",
            "remove the cause that the message names. The sidecar tries again by itself.",
        ),
    };
    let message = format!("{} ago: {}", age(cluster.now.as_second() - last.at), last.message);
    Finding::fail("events", reason, message).fix(Who::Administrator, advice, kubectl::describe_claim(claim))
}

/// `None` if there is no PV for the claim.
pub fn binding(claim: &Claim, inputs: &Inputs, waited: i64) -> Option<Finding> {
    let volume = match &inputs.volume {
        Ok(volume) => volume.as_ref()?,
        Err(_) if claim.is_unbound() => return None,
        Err(error) => {
            return Some(Finding::unread("pv", &format!("the PV {}", claim.spec.volume_name), error));
        }
    };
    let name = &volume.metadata.name;
    let other = volume.spec.claim_ref.as_ref().filter(|to| !to.uid.is_empty() && !to.is_to(&claim.metadata));
    if let Some(other) = other {
        let message =
            format!("the PV {name} is reserved for another claim, {}/{}", other.namespace, other.name);
        let command = kubectl::describe("pv", &Key::global(name));
        return Some(Finding::fail("pv", "VolumeTaken", message).fix(
            Who::Owner,
            "create the claim again.",
            command,
        ));
    }
    if waited < GRACE {
        return Some(Finding::ok(
            "pv",
            Reason::Binding.code(),
            format!("the PV {name} exists, and Kubernetes is binding it"),
        ));
    }
    let advice = "check that the PV fits the claim, and that kube-controller-manager runs.";
    let finding = Finding::fail(
        "pv",
        "VolumeNotBound",
        format!("the PV {name} exists, but Kubernetes has not bound it"),
    );
    Some(finding.fix(Who::Administrator, advice, kubectl::describe_claim(claim)))
}

pub fn missing_volume(claim: &Claim) -> Finding {
    let message = format!("the claim asks for the PV {} by name, and there is none", claim.spec.volume_name);
    let advice = "create that PV, or create the claim again without spec.volumeName.";
    Finding::fail("pv", "VolumeNotFound", message).fix(Who::Owner, advice, None)
}

pub fn without_blocker(claim: &Claim, cluster: &ClusterState) -> Finding {
    let now = cluster.now.as_second();
    let Some(provisioner) = cluster.provisioner_of(claim) else {
        let why = "no provisioner has been handed the claim: its class is missing, or waits for a pod";
        return Finding::unknown("claim", "Forbidden", why);
    };
    let is_at_work =
        cluster.events_on(claim).any(|each| each.reason == "Provisioning" && now - each.at < GRACE);
    if is_at_work || cluster.intent_of(claim).is_some() {
        return Finding::ok("claim", Reason::Queued.code(), format!("{provisioner} is making the volume"));
    }
    // With late binding, the wait for a provisioner begins with the pod.
    let first_pod = pods_of(claim, cluster)
        .filter_map(|pod| Some(pod.metadata.creation_timestamp.as_ref()?.0.as_second()))
        .min();
    let made = claim.metadata.creation_timestamp.map(|time| time.seconds);
    let waited = now - made.max(first_pod.filter(|_| claim.selected_node().is_some())).unwrap_or(0);
    if waited < GRACE {
        let why =
            format!("no blocker is in sight, and {provisioner} has not answered yet; ask again in a minute");
        return Finding::unknown("claim", "TooEarly", why);
    }
    let sidecar = cluster.sidecar_of(claim).and_then(|sidecar| sidecar.as_ref().ok());
    Finding::fail("claim", "NoAnswer", format!("{provisioner} has neither made a PV nor said why")).fix(
        Who::Administrator,
        "its sidecar may be down, or lack permissions. `csi-provisioner doctor` tells which.",
        sidecar.unwrap_or(&SidecarLeases::default()).doctor_command(),
    )
}
