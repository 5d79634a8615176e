//! The objects that one claim's request is made from, and the PV that it may have led to.

use futures::future::OptionFuture;

use super::claim::describe;
use super::class;
use crate::cluster::ApiResult;
use crate::config::Config;
use crate::diagnose::reader::Reader;
use crate::diagnose::report::{Finding, Who};
use crate::diagnose::words::quoted;
use crate::driver::Profile;
use crate::model::{AttributesClass, Claim, Class, Key, Secret, Snapshot, SnapshotContent, Volume};
use crate::plan::intent::Intent;
use crate::plan::secrets;
use crate::plan::source::{self, Content, Source};

type Found<T> = ApiResult<Option<T>>;

pub struct Inputs {
    source: Option<Origin>,
    secret: Option<Finding>,
    attributes: Option<Found<AttributesClass>>,
    pub volume: Found<Volume>,
}

/// A data source, with what it is bound to.
enum Origin {
    Snapshot(Key, Box<Found<(Snapshot, Option<SnapshotContent>)>>),
    Claim(Key, Box<Found<(Claim, Option<Volume>)>>),
    Populator,
    Invalid(String),
}

impl Inputs {
    pub async fn read(
        reader: &Reader,
        claim: &Claim,
        class: Option<&Class>,
        intent: Option<&Intent>,
    ) -> Self {
        let volume = match intent {
            _ if !claim.is_unbound() => claim.spec.volume_name.clone(),
            Some(intent) => intent.volume.clone(),
            None => Config::default().naming.volume(&claim.metadata.uid),
        };
        let (key, attributes) = (Key::global(&volume), claim.attributes_class().map(Key::global));
        let (source, secret, attributes, volume) = tokio::join!(
            read_origin(reader, claim),
            OptionFuture::from(class.map(|class| check_secret(reader, claim, class, &volume))),
            OptionFuture::from(attributes.as_ref().map(|key| reader.get(key))),
            reader.get(&key),
        );
        Self { source, secret: secret.flatten(), attributes, volume }
    }

    pub fn findings(&self, claim: &Claim, driver: &str) -> Vec<Finding> {
        let source = self.source.as_ref().map(|origin| judge_origin(origin, claim, driver));
        let attributes = claim.attributes_class().zip(self.attributes.as_ref());
        let attributes = attributes.map(|(name, found)| judge_attributes(name, found, driver));
        [source, self.secret.clone(), attributes].into_iter().flatten().collect()
    }
}

async fn read_origin(reader: &Reader, claim: &Claim) -> Option<Origin> {
    // What the driver and its gates allow is not known here. The sidecar's events tell of that.
    let capable = Profile { snapshots: true, clones: true, ..Profile::default() };
    Some(match source::classify(claim, true, &capable) {
        Ok(Content::Empty) => return None,
        Ok(Content::Populator) => Origin::Populator,
        Err(cause) => Origin::Invalid(cause),
        Ok(Content::From(Source::Snapshot(key))) => {
            let read = async {
                let Some(snapshot) = reader.get::<Snapshot>(&key).await? else { return Ok(None) };
                let content = snapshot.status.bound_volume_snapshot_content_name.clone().unwrap_or_default();
                Ok(Some((snapshot, reader.get(&Key::global(content)).await?)))
            };
            Origin::Snapshot(key.clone(), Box::new(read.await))
        }
        Ok(Content::From(Source::Claim(key))) => {
            let read = async {
                let Some(original) = reader.get::<Claim>(&key).await? else { return Ok(None) };
                let volume = reader.get(&Key::global(&original.spec.volume_name)).await?;
                Ok(Some((original, volume)))
            };
            Origin::Claim(key.clone(), Box::new(read.await))
        }
    })
}

fn judge_origin(origin: &Origin, claim: &Claim, driver: &str) -> Finding {
    let unusable = |cause, command| {
        Finding::fail("source", "SourceUnusable", cause).fix(Who::Owner, "look at the data source.", command)
    };
    let (kind, key, checked) = match origin {
        Origin::Invalid(cause) => return unusable(cause.clone(), describe(claim)),
        Origin::Populator => {
            let why = "a volume populator, not the sidecar, must provision this claim";
            let advice = "check that the populator for the data source's kind is running.";
            return Finding::unknown("source", "WaitingForPopulator", why).fix(
                Who::Administrator,
                advice,
                describe(claim),
            );
        }
        Origin::Snapshot(key, read) => {
            let check = |(snapshot, content): &(Snapshot, Option<SnapshotContent>)| {
                let name = source::content_name(claim, snapshot)?;
                let content =
                    content.as_ref().ok_or_else(|| format!("there is no snapshotcontent {name}"))?;
                source::snapshot_handle(claim, snapshot, content, driver, false)
            };
            ("volumesnapshot", key, (**read).as_ref().map(|found| found.as_ref().map(check)))
        }
        Origin::Claim(key, read) => {
            let check = |(original, volume): &(Claim, Option<Volume>)| {
                source::source_volume_name(claim, original)?;
                source::clone_handle(claim, original, volume.as_ref(), driver)
            };
            ("pvc", key, (**read).as_ref().map(|found| found.as_ref().map(check)))
        }
    };
    let namespace = quoted(&key.namespace);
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
            format!("kubectl get {kind} -n {namespace}"),
        ),
        Ok(Some(Err(cause))) => {
            unusable(cause, format!("kubectl describe {kind} {} -n {namespace}", quoted(&key.name)))
        }
        Ok(Some(Ok(_))) => Finding::ok("source", "SourceReady", format!("the {kind} {key} is ready")),
    }
}

/// `None` if the class names no Secret for provisioning.
async fn check_secret(reader: &Reader, claim: &Claim, class: &Class, volume: &str) -> Option<Finding> {
    let reference = match secrets::resolve(&class.parameters, volume, &claim.metadata) {
        Ok(references) => references.provisioner?,
        Err(cause) => return Some(class::invalid(class, &cause)),
    };
    let key = Key::new(reference.namespace, reference.name);
    let exists = reader.get::<Secret>(&key).await.map(|secret| secret.is_some());
    Some(judge_secret(&key, class, &exists))
}

fn judge_secret(key: &Key, class: &Class, exists: &ApiResult<bool>) -> Finding {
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
