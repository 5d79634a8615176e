//! Why a PV has not gone: each finalizer, and what it awaits.

use k8s_openapi::jiff::Timestamp;

use super::progress::GRACE;
use crate::cli::read::Reader;
use crate::cli::read::drivers::driver_for;
use crate::cli::read::leases::{self, intents_in};
use crate::cli::read::objects::Event;
use crate::cli::read::sidecar::SidecarLeases;
use crate::cli::report::kubectl;
use crate::cli::report::words::{age, quoted};
use crate::cli::report::{Finding, Report, Who};
use crate::cluster::{ApiResult, Scope};
use crate::model::{Attachment, Key, Pv, names};
use crate::plan::ownership::Ownership;

const HELD_BY_INTENT: &str = "the PV stays until its intent is closed, or the journal has been out of use for 10 \
                              minutes; removing the finalizer by hand puts the disk at risk";

struct Facts {
    now: Timestamp,
    volume: Pv,
    attachments: ApiResult<Vec<Attachment>>,
    sidecar: ApiResult<SidecarLeases>,
    has_intent: bool,
    events: ApiResult<Vec<Event>>,
}

pub async fn explain(reader: &Reader, name: &str) -> Report {
    let volume: Pv = match reader.get(&Key::global(name)).await {
        Ok(Some(volume)) => volume,
        Ok(None) => return Finding::unknown("pv", "NotFound", format!("there is no PV {name}")).into(),
        Err(error) => return Finding::unread("pv", &format!("the PV {name}"), &error).into(),
    };
    let (all, about) = (Scope::default(), format!("involvedObject.uid={}", volume.metadata.uid));
    let attaches = |each: &Attachment| each.spec.source.persistent_volume_name.as_deref() == Some(name);
    let (attachments, leases, events) = tokio::join!(
        reader.list(&all, attaches),
        leases::everywhere(reader),
        reader.events("default", &about)
    );
    let (now, has_intent, sidecar) = match leases {
        Ok((leases, now)) => {
            let has_intent = intents_in(&leases).iter().any(|record| record.intent.volume == name);
            (
                now,
                has_intent,
                Ok(SidecarLeases::find(&leases, now, driver_of(&volume), None).with_pod(reader).await),
            )
        }
        Err(error) => (Timestamp::now(), false, Err(error)),
    };
    judge(&Facts { now, volume, attachments, sidecar, has_intent, events })
}

fn driver_of(volume: &Pv) -> &str {
    let maker = volume.metadata.annotation(names::PROVISIONED_BY).map(driver_for);
    volume.spec.source.csi.as_ref().map(|csi| csi.driver.as_str()).or(maker).unwrap_or_default()
}

fn judge(facts: &Facts) -> Report {
    let Facts { volume, now, .. } = facts;
    let (name, phase, policy) =
        (&volume.metadata.name, &volume.status.phase, &volume.spec.persistent_volume_reclaim_policy);
    let state = format!("{name} is {phase}, with reclaim policy {policy}");
    let deleted = volume.metadata.deletion_timestamp.map(|time| now.as_second() - time.seconds);
    let awaits_driver = volume.has_delete_policy() && matches!(phase.as_str(), "Released" | "Failed");
    if deleted.is_none() && !awaits_driver {
        return Finding::ok("pv", "NothingToDelete", format!("{state}; nothing is waiting to delete it"))
            .into();
    }

    let since = deleted.map(|seconds| format!(", and was deleted {} ago", age(seconds))).unwrap_or_default();
    let mut evidence = vec![Finding::ok("pv", "Deleting", format!("{state}{since}"))];
    if deleted.is_some() {
        evidence.extend(volume.metadata.finalizers.iter().map(|each| finalizer(each, volume)));
    }
    evidence.push(attachment(facts));
    if awaits_driver || volume.metadata.has_finalizer(names::VOLUME_FINALIZER) {
        match &facts.sidecar {
            Ok(sidecar) => evidence.extend(sidecar.findings()),
            Err(error) => evidence.push(Finding::unread("lease", "Leases", error)),
        }
        if facts.has_intent {
            evidence.push(Finding::warn("intent", "IntentOpen", HELD_BY_INTENT));
        }
        evidence.push(last_error(facts));
    }
    let otherwise = match deleted {
        Some(GRACE..) if facts.has_intent => Finding::fail("intent", "IntentOpen", HELD_BY_INTENT),
        Some(GRACE..) => Finding::fail("pv", "NoAnswer", "no blocker is in sight, yet the finalizers stay"),
        _ => Finding::unknown("pv", "TooEarly", "no blocker is in sight; the PV should go within a minute"),
    };
    let command = facts.sidecar.as_ref().unwrap_or(&SidecarLeases::default()).doctor_command();
    Report::of(
        evidence,
        otherwise.fix(Who::Administrator, "if it stays, check the driver's sidecars.", command),
    )
}

fn finalizer(finalizer: &str, volume: &Pv) -> Finding {
    let (name, phase) = (quoted(&volume.metadata.name), volume.status.phase.as_str());
    let awaits = |what: &str| format!("{finalizer} awaits {what}");
    let waiting = |what: &str| Finding::warn("finalizer", "FinalizerWaiting", awaits(what));
    match (finalizer, &volume.spec.claim_ref) {
        ("kubernetes.io/pv-protection", Some(claim)) if phase == "Bound" => {
            let message = awaits(&format!("the deletion of the claim {}/{}", claim.namespace, claim.name));
            let advice = match volume.has_delete_policy() {
                true => {
                    "the PV works on, and goes with its claim. So does the data, unless the policy is Retain."
                }
                false => "the PV works on, and goes with its claim.",
            };
            let command = kubectl::describe("pvc", &Key::new(&claim.namespace, &claim.name));
            Finding::fail("finalizer", "VolumeInUse", message).fix(Who::Owner, advice, command)
        }
        ("kubernetes.io/pv-protection" | "kubernetes.io/pv-controller", _) => {
            waiting("kube-controller-manager")
        }
        (names::VOLUME_FINALIZER, _) if !volume.has_delete_policy() => {
            waiting("the sidecar, which removes it and keeps the volume")
        }
        (names::VOLUME_FINALIZER, _) => {
            let disk = Ownership::new(driver_of(volume), None, None).volume_id(volume);
            let leak = format!("removing it by hand would leak the disk {}", disk.as_ref().unwrap_or(&name));
            if matches!(phase, "Bound" | "Released") {
                return waiting(&format!("the deletion of the volume; {leak}"));
            }
            let message = awaits(&format!("a release that will not come, since the PV is {phase}; {leak}"));
            Finding::fail("finalizer", "NeverReleased", message).fix(
                Who::Administrator,
                "let the PV go and keep the disk, which is then yours to delete.",
                format!("kubectl patch pv {name} \\\n  -p '{{\"spec\":{{\"persistentVolumeReclaimPolicy\":\"Retain\"}}}}'"),
            )
        }
        _ if finalizer.starts_with("external-attacher/") => waiting("the end of every VolumeAttachment"),
        _ => Finding::fail("finalizer", "ForeignFinalizer", awaits("the controller that set it")).fix(
            Who::Administrator,
            "check that controller; managedFields names it.",
            format!("kubectl get pv {name} -o yaml --show-managed-fields"),
        ),
    }
}

fn attachment(facts: &Facts) -> Finding {
    match facts.attachments.as_deref() {
        Err(error) => Finding::unread("node", "VolumeAttachments", error),
        Ok([]) => Finding::ok("node", "Detached", "the volume is attached to no node"),
        Ok([first, ..]) => {
            let message = format!("the volume is still attached to the node {}", first.spec.node_name);
            Finding::fail("node", "StillAttached", message).fix(
                Who::Administrator,
                "see what keeps it from being detached.",
                kubectl::describe("volumeattachment", &Key::global(&first.metadata.name)),
            )
        }
    }
}

fn last_error(facts: &Facts) -> Finding {
    let events = match &facts.events {
        Ok(events) => events,
        Err(error) => return Finding::unread("events", "events", error),
    };
    let Some(last) = events.iter().rfind(|each| each.reason == "VolumeFailedDelete") else {
        return Finding::ok("events", "NoErrorReported", "none tells of a failure");
    };
    let message = format!("{} ago: {}", age(facts.now.as_second() - last.at), last.message);
    Finding::fail("events", "DeletionFailed", message).fix(
        Who::Administrator,
        "remove the cause that the message names. The sidecar tries again by itself.",
        kubectl::describe("pv", &Key::global(&facts.volume.metadata.name)),
    )
}
