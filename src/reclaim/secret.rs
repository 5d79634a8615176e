//! The credentials with which a volume is deleted.

use super::{Attempt, Hold};
use crate::cluster::Fault;
use crate::model::{Key, Kind, Secret, SecretReference, Volume, names};
use crate::plan::secrets::resolve_for_deletion;
use crate::tenure::{Blocked, Topic};
use crate::work::{Next, digest};

impl Attempt<'_> {
    /// `None` if the PV calls for no Secret.
    pub(super) async fn read_secret(&self, volume: &Volume) -> Result<Option<Secret>, Hold> {
        let Some(reference) = self.secret_reference(volume)? else { return Ok(None) };
        match self.base.api.secret(&reference).await {
            Ok(secret) => Ok(Some(secret)),
            // It often goes with the claim's namespace, and many drivers can delete without it.
            Err(error) if error.fault == Fault::NotFound => {
                tracing::warn!(volume = &*self.name, %error, "Deleting a volume without its Secret");
                Ok(Some(Secret::default()))
            }
            Err(error) => Err(Hold::failed(Blocked::Secret, error.message, Next::Poll)),
        }
    }

    fn secret_reference(&self, volume: &Volume) -> Result<Option<SecretReference>, Hold> {
        let noted = |key| volume.metadata.annotation(key);
        if let Some((name, namespace)) =
            noted(names::DELETION_SECRET_NAME).zip(noted(names::DELETION_SECRET_NAMESPACE))
        {
            let is_named = !name.is_empty() && !namespace.is_empty();
            return Ok(is_named.then(|| SecretReference { name: name.into(), namespace: namespace.into() }));
        }
        let classes = &self.tenure.feeds.classes;
        if !classes.is_listed() {
            self.listen(Topic::Feed(Kind::Class));
            return Err(Hold::feed(classes));
        }
        self.listen(Topic::Class(digest(volume.class_name())));
        let class = self.tenure.view.borrow().classes.get(volume.class_name());
        let Some((class, claim)) = class.zip(volume.spec.claim_ref.as_ref()) else { return Ok(None) };
        let class = match volume.spec.source.csi {
            Some(_) => class,
            None => self.base.ownership.translate(&class).map_err(Hold::invalid)?,
        };
        resolve_for_deletion(&class.parameters, &self.name, &Key::new(&claim.namespace, &claim.name))
            .map_err(Hold::invalid)
    }
}
