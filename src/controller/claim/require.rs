//! The checks and reads that the steps share. Each gives what is asked for, or the `Hold` that says why not.

use std::rc::Rc;

use super::{Attempt, Hold};
use crate::cluster::watcher::Watcher;
use crate::controller::context::Trigger;
use crate::driver::Connection;
use crate::model::Reason;
use crate::model::config::JournalMode;
use crate::model::{Claim, Class, Key, Kind, Pv};
use crate::plan::intent::Intent;
use crate::runtime::{Requeue, digest};

impl Attempt<'_> {
    /// Holds the claim until the feed has been listed, and says why if that keeps failing.
    pub(super) fn require(&self, feed: &Watcher) -> Result<(), Hold> {
        if feed.is_listed() {
            return Ok(());
        }
        self.wake_on(Trigger::Watcher(feed.kind));
        let waiting = if feed.last_error().is_some() { Reason::Api } else { Reason::Queued };
        Err(Hold { waiting, warning: feed.last_error(), next: Requeue::IDLE })
    }

    pub(super) fn find_class(&self, name: &str) -> Result<Option<Rc<Class>>, Hold> {
        self.require(&self.cx.watchers.classes)?;
        self.wake_on(Trigger::Class(digest(name)));
        Ok(self.cx.cache.borrow().classes.get(name))
    }

    pub(super) async fn require_no_volume(&mut self, name: &str) -> Result<(), Hold> {
        let Some(volume) = self.read_volume(name).await? else { return Ok(()) };
        if volume.claim_uid() == Some(&self.uid) {
            self.account_for(&volume);
            return Err(Hold::SERVED);
        }
        let mut warning = format!("the PV {name} exists, and is not this claim's; create the claim again");
        if self.clients.config.naming.uid_length.is_some() {
            warning += ", and raise --volume-name-uuid-length so that names do not collide";
        }
        Err(Hold::invalid(warning))
    }

    pub(super) async fn read_volume(&self, name: &str) -> Result<Option<Pv>, Hold> {
        self.wake_on(Trigger::VolumeDeleted(digest(name)));
        let read = self.clients.api.get::<Pv>(&Key::global(name)).await;
        read.map_err(|error| Hold::api(format_args!("cannot tell whether the PV {name} exists"), &error))
    }

    /// A volume that is started now can be made, recorded and saved.
    pub(super) fn require_means(&self) -> Result<(), Hold> {
        let journal = &self.cx.journal;
        if !self.clients.permissions.are_basics_asked() {
            self.wake_on(Trigger::Permissions);
            return Err(Hold::quiet(Reason::Queued, Requeue::IDLE));
        }
        if journal.is_loading() {
            return Err(Hold::quiet(Reason::Journal, Requeue::IDLE));
        }
        if self.clients.permissions.lacks("create", Kind::Pv) {
            let warning = "the provisioner may not create persistentvolumes, so it starts no volume; its \
                           administrator can get the missing rule from `csi-provisioner doctor`";
            return Err(Hold::failed(Reason::Permissions, warning).then(Requeue::IDLE));
        }
        if let Some(cause) = journal.availability().outage() {
            self.do_without_journal(cause)?;
        }
        self.connection().map(drop)
    }

    pub(super) fn do_without_journal(&self, cause: &str) -> Result<(), Hold> {
        if self.clients.config.journal != JournalMode::Required {
            return Ok(());
        }
        let warning =
            format!("no volume is started, since --journal=required and the journal is out of use: {cause}");
        Err(Hold::polled(Reason::Journal, warning))
    }

    pub(super) fn connection(&self) -> Result<Rc<dyn Connection>, Hold> {
        self.wake_on(Trigger::DriverConnected);
        let down = |cause| {
            Hold::failed(Reason::DriverDown, format!("waiting for the driver: {cause}")).then(Requeue::IDLE)
        };
        self.clients.driver.connection().map_err(down)
    }

    pub(super) async fn look_again(&self) -> Result<(), Hold> {
        if self.cx.journal.look_again().await {
            return Ok(());
        }
        Err(Hold::polled(Reason::Api, "the journal cannot be read, so the request has to wait"))
    }

    /// The intent's claim, read afresh. `None` if it is gone or bound.
    pub(super) async fn read_unbound_claim(&self, intent: &Intent) -> Result<Option<Claim>, Hold> {
        let read = self.clients.api.get::<Claim>(&intent.claim).await;
        let claim = read.map_err(|error| Hold::api("cannot read the claim", &error))?;
        Ok(claim.filter(|claim| claim.metadata.uid == intent.claim_uid && claim.is_unbound()))
    }
}
