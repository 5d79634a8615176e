//! Deletes a released volume, and then its PV.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::{Attempt, Hold};
use crate::cluster::ErrorKind;
use crate::controller::context::Trigger;
use crate::model::Reason;
use crate::model::{Kind, Pv, Secret, names};
use crate::plan::disk::VolumeHandle;
use crate::plan::guard::still_used_by;
use crate::plan::safeguard::Safeguard;
use crate::plan::volume::volume_reference;
use crate::runtime::metrics::METRICS;
use crate::runtime::{Requeue, digest};

/// Detaching takes a while even when all is well.
const DETACHMENT_GRACE: Duration = Duration::from_mins(5);

impl Attempt<'_> {
    pub(super) async fn delete(&mut self, volume: &Pv) -> Result<(), Hold> {
        let (began, meta) = (Instant::now(), &volume.metadata);
        if self.memory.deleted.as_ref() != Some(&meta.uid) {
            self.delete_from_driver(volume).await?;
            self.cx.usage.note_volume(volume);
            self.memory.deleted = Some(meta.uid.clone());
        }
        let api = &self.clients.api;
        let mut removal = if meta.is_deleting() { Ok(()) } else { api.delete_pv(meta).await };
        if removal.is_ok() && meta.has_finalizer(names::VOLUME_FINALIZER) {
            removal = api.remove_pv_finalizer(meta).await;
        }
        if let Some(error) = removal.err().filter(|error| error.kind != ErrorKind::NotFound) {
            return Err(Hold::api("the volume is deleted, but its PV cannot be removed", &error));
        }
        info!(volume = meta.name, "Deleted");
        let class = [&volume.spec.storage_class_name];
        METRICS.deleted.with_label_values(&class).inc();
        METRICS.delete_seconds.with_label_values(&class).observe(began.elapsed().as_secs_f64());
        Ok(())
    }

    /// The id and the credentials to delete with, or `None` if the volume is to stay. It reads and never writes.
    pub(super) async fn clear_for_deletion(&mut self, volume: &Pv) -> Result<Option<(String, Secret)>, Hold> {
        let ownership = &self.clients.ownership;
        ownership.reaches(volume).map_err(Hold::invalid)?;
        let id = ownership.volume_id(volume).map_err(Hold::invalid)?;
        self.clients.capabilities.check_provisions().map_err(Hold::invalid)?;
        self.require_no_intent()?;
        self.require_listed_volumes()?;
        self.require_detached(volume)?;

        let is_shared = self.cx.cache.borrow().volumes.may_share_its_disk(volume, &ownership.driver);
        if is_shared && self.leaves_disk_to_another(volume).await? {
            return Ok(None);
        }
        let secret = self.read_secret(volume).await?;
        // Those reads took time, in which someone may have changed their mind.
        if (is_shared || secret.is_some()) && Safeguard::FreshRead.is_on() {
            if self
                .read()
                .await?
                .is_none_or(|fresh| fresh.metadata.resource_version != volume.metadata.resource_version)
            {
                return Err(Hold::quiet(Reason::Api, Requeue::SOON));
            }
            self.require_detached(volume)?;
        }
        Ok(Some((id, secret.unwrap_or_default())))
    }

    async fn delete_from_driver(&mut self, volume: &Pv) -> Result<(), Hold> {
        let Some((id, secret)) = self.clear_for_deletion(volume).await? else { return Ok(()) };
        self.wake_on(Trigger::DriverConnected);
        let down = |cause| {
            Hold::failed(Reason::DriverDown, format!("waiting for the driver: {cause}"), Requeue::IDLE)
        };
        let session = self.clients.driver.connection().map_err(down)?;
        if let Some(caution) =
            self.clients.ownership.plugin.and_then(|plugin| plugin.deletion_warning(volume))
        {
            self.caution(volume, caution);
        }
        let deletion = session.delete_volume(&id, &secret, volume.spec.source.csi.is_none()).await;
        deletion.map_err(|error| Hold::failed(Reason::DriverError, error.to_string(), Requeue::Retry))
    }

    /// Only the whole list tells whether another PV has the same disk.
    fn require_listed_volumes(&self) -> Result<(), Hold> {
        let feed = &self.cx.watchers.volumes;
        if feed.is_listed() { Ok(()) } else { Err(Hold::feed(feed)) }
    }

    fn require_detached(&mut self, volume: &Pv) -> Result<(), Hold> {
        if !self.clients.capabilities.attaches {
            return Ok(());
        }
        let feed = &self.cx.watchers.attachments;
        let node = self.cx.cache.borrow().attachments.node_of(&self.name).map(str::to_owned);
        if feed.is_current() && node.is_none() {
            return Ok(());
        }
        self.wake_on(Trigger::Watcher(Kind::Attachment));
        let Some(node) = node.filter(|_| feed.is_current()) else {
            return Err(Hold::feed(feed));
        };
        self.wake_on(Trigger::Detached(digest(&self.name)));
        let message = format!("persistentvolume {} is still attached to node {node}", self.name);
        let is_news = self.memory.attached_since.is_none();
        let left = DETACHMENT_GRACE
            .saturating_sub(self.memory.attached_since.get_or_insert_with(Instant::now).elapsed());
        if left.is_zero() {
            return Err(Hold::failed(
                Reason::Attached,
                format!("{message}; see its VolumeAttachment"),
                Requeue::IDLE,
            ));
        }
        if is_news {
            self.clients.events.normal(volume_reference(&volume.metadata), "VolumeDeleteWaiting", message);
        }
        Err(Hold::quiet(Reason::Attached, Requeue::After(left)))
    }

    /// If another PV still needs the disk, that one tracks it from now on and only this PV goes.
    async fn leaves_disk_to_another(&self, volume: &Pv) -> Result<bool, Hold> {
        let driver = &self.clients.capabilities.name;
        let found = self.cx.scans.find(&self.name, VolumeHandle::of_volume(driver, volume).as_slice()).await;
        let others =
            found.map_err(|error| Hold::api("cannot tell whether another PV has this volume", &error))?;
        let Some(other) = still_used_by(driver, volume, &others).filter(|_| Safeguard::SharedDisks.is_on())
        else {
            return Ok(false);
        };
        self.require_no_stranded_intent()?;
        let other = &other.metadata.name;
        self.caution(
            volume,
            format!("the PV is removed but its volume is kept, since the PV {other} also stands for it"),
        );
        Ok(true)
    }

    pub(super) fn caution(&self, volume: &Pv, message: String) {
        warn!(volume = &*self.name, "{message}");
        self.clients.events.warning(volume_reference(&volume.metadata), "VolumeDeleteCaution", message);
    }
}
