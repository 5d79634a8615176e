//! Reads the objects that one claim's request is made from, and the PV that it may have led to.

use futures::future::OptionFuture;

use crate::cli::read::Reader;
use crate::cluster::ApiResult;
use crate::model::Capabilities;
use crate::model::config::Config;
use crate::model::{AttributesClass, Claim, Class, Key, Pv, Secret, Snapshot, SnapshotContent};
use crate::plan::intent::Intent;
use crate::plan::secrets;
use crate::plan::source::{self, Content, Source};

pub type Found<T> = ApiResult<Option<T>>;

pub struct Inputs {
    pub source: Option<Origin>,
    pub secret: Option<NamedSecret>,
    pub attributes: Option<Found<AttributesClass>>,
    pub volume: Found<Pv>,
}

/// A data source, with what it is bound to.
pub enum Origin {
    Snapshot(Key, Box<Found<(Snapshot, Option<SnapshotContent>)>>),
    Claim(Key, Box<Found<(Claim, Option<Pv>)>>),
    Populator,
    Invalid(String),
}

/// The provisioner Secret that the class names.
pub enum NamedSecret {
    At { key: Key, exists: ApiResult<bool> },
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
            OptionFuture::from(class.map(|class| read_secret(reader, claim, class, &volume))),
            OptionFuture::from(attributes.as_ref().map(|key| reader.get(key))),
            reader.get(&key),
        );
        Self { source, secret: secret.flatten(), attributes, volume }
    }
}

async fn read_origin(reader: &Reader, claim: &Claim) -> Option<Origin> {
    // What the driver and its gates allow is not known here. The sidecar's events tell of that.
    let capable = Capabilities { snapshots: true, clones: true, ..Capabilities::default() };
    Some(match source::classify(claim, true, &capable) {
        Ok(Content::Empty) => return None,
        Ok(Content::Populator) => Origin::Populator,
        Err(cause) => Origin::Invalid(cause.to_string()),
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

/// `None` if the class names no Secret for provisioning.
async fn read_secret(reader: &Reader, claim: &Claim, class: &Class, volume: &str) -> Option<NamedSecret> {
    let reference = match secrets::resolve(&class.parameters, volume, &claim.metadata) {
        Ok(references) => references.provisioner?,
        Err(cause) => return Some(NamedSecret::Invalid(cause.to_string())),
    };
    let key = Key::new(reference.namespace, reference.name);
    let exists = reader.get::<Secret>(&key).await.map(|secret| secret.is_some());
    Some(NamedSecret::At { key, exists })
}
