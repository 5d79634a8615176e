//! Whether a claim's data source, Secret and attributes class let a request be made.

use super::class;
use super::inputs::{Found, NamedSecret, Origin};
use super::state::ClusterState;
use crate::cli::report::kubectl;
use crate::cli::report::words::quoted;
use crate::cli::report::{Finding, Who};
use crate::model::{AttributesClass, Claim, Class, Pv, Snapshot, SnapshotContent};
use crate::plan::{secrets, source};

pub fn findings(claim: &Claim, driver: &str, cluster: &ClusterState) -> Vec<Finding> {
    let Some(inputs) = cluster.inputs.get(&claim.metadata.uid) else { return Vec::new() };
    let secret = inputs.secret.as_ref().zip(cluster.class_of(claim));
    let attributes = claim.attributes_class().zip(inputs.attributes.as_ref());
    let findings = [
        inputs.source.as_ref().map(|origin| judge_origin(origin, claim, driver)),
        secret.map(|(secret, class)| judge_secret(secret, class)),
        attributes.map(|(name, found)| judge_attributes(name, found, driver)),
    ];
    findings.into_iter().flatten().collect()
}

fn judge_origin(origin: &Origin, claim: &Claim, driver: &str) -> Finding {
    let unusable = |cause, command| {
        Finding::fail("source", "SourceUnusable", cause).fix(Who::Owner, "look at the data source.", command)
    };
    let (kind, key, checked) = match origin {
        Origin::Invalid(cause) => return unusable(cause.clone(), kubectl::describe_claim(claim)),
        Origin::Populator => {
            let why = "a volume populator, not the sidecar, must provision this claim";
            let advice = "check that the populator for the data source's kind is running.";
            return Finding::unknown("source", "WaitingForPopulator", why).fix(
                Who::Administrator,
                advice,
                kubectl::describe_claim(claim),
            );
        }
        Origin::Snapshot(key, read) => {
            let check = |(snapshot, content): &(Snapshot, Option<SnapshotContent>)| {
                let name = source::content_name(claim, snapshot).map_err(|error| error.to_string())?;
                let content =
                    content.as_ref().ok_or_else(|| format!("there is no snapshotcontent {name}"))?;
                source::snapshot_handle(claim, snapshot, content, driver, false)
                    .map_err(|error| error.to_string())
            };
            ("volumesnapshot", key, (**read).as_ref().map(|found| found.as_ref().map(check)))
        }
        Origin::Claim(key, read) => {
            let check = |(original, volume): &(Claim, Option<Pv>)| {
                source::source_volume_name(claim, original).map_err(|error| error.to_string())?;
                source::clone_handle(claim, original, volume.as_ref(), driver)
                    .map_err(|error| error.to_string())
            };
            ("pvc", key, (**read).as_ref().map(|found| found.as_ref().map(check)))
        }
    };
    match checked {
        Err(error) => Finding::unread("source", &format!("the {kind} {key} or what it is bound to"), error),
        Ok(None) => Finding::fail(
            "source",
            "SourceNotFound",
            format!("the data source, {kind} {key}, does not exist"),
        )
        .fix(
            Who::Owner,
            "create it, or create the claim again with another.",
            format!("kubectl get {kind} -n {}", quoted(&key.namespace)),
        ),
        Ok(Some(Err(cause))) => unusable(cause, kubectl::describe(kind, key)),
        Ok(Some(Ok(_))) => Finding::ok("source", "SourceReady", format!("the {kind} {key} is ready")),
    }
}

fn judge_secret(secret: &NamedSecret, class: &Class) -> Finding {
    let (key, exists) = match secret {
        NamedSecret::At { key, exists } => (key, exists),
        NamedSecret::Invalid(cause) => return class::invalid(class, cause),
    };
    let parameter = secrets::provisioner_parameter(&class.parameters).unwrap_or_default();
    match exists {
        Err(error) => Finding::unread("secret", &format!("the Secret {key}"), error),
        Ok(true) => Finding::ok("secret", "SecretFound", format!("the Secret {key} exists")),
        Ok(false) => {
            let class = &class.metadata.name;
            let message = format!(
                "the Secret {key} does not exist; the parameter {parameter} of the class {class} names it"
            );
            let (name, namespace) = (quoted(&key.name), quoted(&key.namespace));
            Finding::fail("secret", "SecretNotFound", message).fix(
                Who::Administrator,
                "create it, from a file of the KEY=VALUE lines that the driver needs.",
                format!("kubectl create secret generic {name} -n {namespace} \\\n  --from-env-file=FILE"),
            )
        }
    }
}

fn judge_attributes(name: &str, found: &Found<AttributesClass>, driver: &str) -> Finding {
    let what = format!("the VolumeAttributesClass {name}");
    let cause = match found {
        Err(error) => return Finding::unread("class", &what, error),
        Ok(Some(class)) if class.driver_name == driver => {
            return Finding::ok("class", "AttributesClassFound", format!("{what} exists"));
        }
        Ok(Some(class)) => format!("{what} is for the driver {}", class.driver_name),
        Ok(None) => format!("{what} does not exist"),
    };
    let advice = "create the claim again with one of this driver's.";
    Finding::fail("class", "AttributesClassUnusable", cause).fix(
        Who::Owner,
        advice,
        "kubectl get volumeattributesclasses".to_owned(),
    )
}
