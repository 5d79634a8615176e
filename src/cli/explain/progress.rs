//! How far a claim has got once nothing stands in its way: its intent, the last error, and its PV.

use super::consumer::pods_of;
use super::inputs::Inputs;
use super::state::ClusterState;
use crate::cli::read::sidecar::SidecarLeases;
use crate::cli::report::kubectl;
use crate::cli::report::words::{age, quoted};
use crate::cli::report::{Finding, Who};
use crate::model::{Claim, Key};

/// In seconds. A controller that works has said or done something by then.
pub const GRACE: i64 = 60;

/// `None` if the journal has none for the claim, or if there is no journal to be seen.
pub fn intent(claim: &Claim, cluster: &ClusterState) -> Option<Finding> {
    let record = cluster.intent_of(claim)?;
    let (volume, since) = (&record.intent.volume, age(cluster.now.as_second().saturating_sub(record.opened)));
    let Some(cause) = &record.status.parked else {
        let message =
            format!("the request for {volume} has been open for {since}, and is repeated until answered");
        return Some(Finding::ok("intent", "IntentOpen", message));
    };
    let sidecar = cluster.sidecar_of(claim).and_then(|sidecar| sidecar.as_ref().ok());
    let place = sidecar.map(|sidecar| format!(" -n {}", quoted(&sidecar.namespace))).unwrap_or_default();
    Some(Finding::fail("intent", "IntentParked", format!("the request for {volume} is parked: {cause}")).fix(
        Who::Administrator,
        "it resumes once that cause is gone. `intents forget` drops it, and may leak the volume.",
        format!("csi-provisioner intents{place}"),
    ))
}

pub fn last_error(claim: &Claim, cluster: &ClusterState) -> Finding {
    if let Err(error) = &cluster.events {
        return Finding::unread("events", "events", error).vital();
    }
    let Some(last) =
        cluster.events_on(claim).find(|each| each.is_warning && each.reason == "ProvisioningFailed")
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
        text if text.contains("rpc error") => ("DriverError", "the driver refused; its log may say more."),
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
            "Binding",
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
        return Finding::ok("claim", "InProgress", format!("{provisioner} is making the volume"));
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
        "its sidecar may be down, or lack rights. `csi-provisioner doctor` tells which.",
        sidecar.unwrap_or(&SidecarLeases::default()).doctor_command(),
    )
}
