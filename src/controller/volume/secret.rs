//! The credentials with which a volume is deleted.

use super::{Attempt, Hold};
use crate::cluster::ErrorKind;
use crate::controller::context::Trigger;
use crate::model::Reason;
use crate::model::{Key, Kind, Pv, Secret, SecretReference, names};
use crate::plan::secrets::resolve_for_deletion;
use crate::runtime::{Requeue, digest};

impl Attempt<'_> {
    /// `None` if the PV calls for no Secret.
    pub(super) async fn read_secret(&self, volume: &Pv) -> Result<Option<Secret>, Hold> {
        let Some(reference) = self.secret_reference(volume)? else { return Ok(None) };
        match self.clients.api.secret(&reference).await {
            Ok(secret) => Ok(Some(secret)),
            // It often goes with the claim's namespace, and many drivers can delete without it.
            Err(error) if error.kind == ErrorKind::NotFound => {
                tracing::warn!(volume = &*self.name, %error, "Deleting a volume without its Secret");
                Ok(Some(Secret::default()))
            }
            Err(error) => Err(Hold::failed(Reason::Secret, error.message, Requeue::Poll)),
        }
    }

    fn secret_reference(&self, volume: &Pv) -> Result<Option<SecretReference>, Hold> {
        let noted = |key| volume.metadata.annotation(key);
        if let Some((name, namespace)) =
            noted(names::DELETION_SECRET_NAME).zip(noted(names::DELETION_SECRET_NAMESPACE))
        {
            let is_named = !name.is_empty() && !namespace.is_empty();
            return Ok(is_named.then(|| SecretReference { name: name.into(), namespace: namespace.into() }));
        }
        let classes = &self.cx.watchers.classes;
        if !classes.is_listed() {
            self.wake_on(Trigger::Watcher(Kind::Class));
            return Err(Hold::feed(classes));
        }
        self.wake_on(Trigger::Class(digest(volume.class_name())));
        let class = self.cx.cache.borrow().classes.get(volume.class_name());
        let Some((class, claim)) = class.zip(volume.spec.claim_ref.as_ref()) else { return Ok(None) };
        let class = match volume.spec.source.csi {
            Some(_) => class,
            None => self.clients.ownership.translate(&class).map_err(Hold::invalid)?,
        };
        resolve_for_deletion(&class.parameters, &self.name, &Key::new(&claim.namespace, &claim.name))
            .map_err(Hold::invalid)
    }
}
