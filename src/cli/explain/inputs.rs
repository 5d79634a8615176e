//! Reads the objects that one claim's request is made from, and the PV that it may have led to.

use futures::future::OptionFuture;

use crate::cli::read::Reader;
use crate::cluster::{ApiResult, Scope};
use crate::model::{
    AttributesClass, Capabilities, Claim, Class, Grant, Key, Pv, Secret, Snapshot, SnapshotContent,
};
use crate::plan::secrets::{self, SecretError};
use crate::plan::source::{self, DataSource, Source, SourceError};

pub type Found<T> = ApiResult<Option<T>>;

pub struct Inputs {
    pub source: Option<SourceObjects>,
    /// If the source is in another namespace.
    pub grants: Option<ApiResult<Vec<Grant>>>,
    pub secret: Option<NamedSecret>,
    pub attributes: Option<Found<AttributesClass>>,
    pub volume: Found<Pv>,
}

/// A data source, with what it is bound to.
pub enum SourceObjects {
    Snapshot(Key, Box<Found<(Snapshot, Option<SnapshotContent>)>>),
    Claim(Key, Box<Found<(Claim, Option<Pv>)>>),
}

/// The provisioner Secret that the class names.
pub enum NamedSecret {
    At {
        key: Key,
        exists: ApiResult<bool>,
    },
    Invalid(SecretError),
    /// It depends on the volume's name, which is not known.
    Unknown,
}

impl Inputs {
    /// The class is translated. `volume` is the name of the claim's volume, if that is known.
    pub async fn read(reader: &Reader, claim: &Claim, class: Option<&Class>, volume: Option<&str>) -> Self {
        let (key, attributes) = (volume.map(Key::global), claim.attributes_class().map(Key::global));
        let foreign = source::foreign_namespace(claim)
            .map(|name| Scope { namespace: Some(name.into()), ..Scope::default() });
        let (source, grants, secret, attributes, volume) = tokio::join!(
            read_source(reader, claim),
            OptionFuture::from(foreign.as_ref().map(|scope| reader.list(scope, |_| true))),
            OptionFuture::from(class.map(|class| read_secret(reader, claim, class, volume))),
            OptionFuture::from(attributes.as_ref().map(|key| reader.get(key))),
            OptionFuture::from(key.as_ref().map(|key| reader.get(key))),
        );
        Self { source, grants, secret: secret.flatten(), attributes, volume: volume.unwrap_or(Ok(None)) }
    }
}

/// What a claim asks for, if neither gate nor driver stands in its way.
pub fn classify_at_best(claim: &Claim) -> Result<DataSource, SourceError> {
    source::classify(claim, true, &Capabilities { snapshots: true, clones: true, ..Capabilities::default() })
}

async fn read_source(reader: &Reader, claim: &Claim) -> Option<SourceObjects> {
    let Ok(DataSource::From(source)) = classify_at_best(claim) else { return None };
    Some(match source {
        Source::Snapshot(key) => {
            let read = async {
                let Some(snapshot) = reader.get::<Snapshot>(&key).await? else { return Ok(None) };
                let content = snapshot.status.bound_volume_snapshot_content_name.clone().unwrap_or_default();
                Ok(Some((snapshot, reader.get(&Key::global(content)).await?)))
            };
            SourceObjects::Snapshot(key.clone(), Box::new(read.await))
        }
        Source::Claim(key) => {
            let read = async {
                let Some(original) = reader.get::<Claim>(&key).await? else { return Ok(None) };
                let volume = reader.get(&Key::global(&original.spec.volume_name)).await?;
                Ok(Some((original, volume)))
            };
            SourceObjects::Claim(key.clone(), Box::new(read.await))
        }
    })
}

/// `None` if the class names no Secret for provisioning.
async fn read_secret(
    reader: &Reader,
    claim: &Claim,
    class: &Class,
    volume: Option<&str>,
) -> Option<NamedSecret> {
    let resolve =
        |volume| secrets::resolve(&class.parameters, volume, &claim.metadata).map(|all| all.provisioner);
    // An outcome that two names share does not depend on the name.
    let [one, other] = ["a", "b"].map(|stand_in| resolve(volume.unwrap_or(stand_in)));
    let reference = match one {
        _ if one != other => return Some(NamedSecret::Unknown),
        Ok(reference) => reference?,
        Err(error) => return Some(NamedSecret::Invalid(error)),
    };
    let key = Key::new(reference.namespace, reference.name);
    let exists = reader.get::<Secret>(&key).await.map(|secret| secret.is_some());
    Some(NamedSecret::At { key, exists })
}
