//! The checks and reads that the steps share. Each gives what is asked for, or the `Hold` that says why not.

use std::rc::Rc;

use super::{Attempt, Hold};
use crate::cluster::feed::Feed;
use crate::config::JournalMode;
use crate::driver::Session;
use crate::model::{Claim, Class, Key, Kind, Volume};
use crate::plan::intent::Intent;
use crate::tenure::Topic;
use crate::view::Waiting;
use crate::work::{Next, digest};

impl Attempt<'_> {
    /// Holds the claim until the feed has been listed, and says why if that keeps failing.
    pub(super) fn require(&self, feed: &Feed) -> Result<(), Hold> {
        if feed.is_listed() {
            return Ok(());
        }
        self.listen(Topic::Feed(feed.kind));
        let waiting = if feed.complaint().is_some() { Waiting::Api } else { Waiting::Queued };
        Err(Hold { waiting, warning: feed.complaint(), next: Next::IDLE })
    }

    pub(super) fn find_class(&self, name: &str) -> Result<Option<Rc<Class>>, Hold> {
        self.require(&self.tenure.feeds.classes)?;
        self.listen(Topic::Class(digest(name)));
        Ok(self.tenure.view.borrow().classes.get(name))
    }

    pub(super) async fn require_no_volume(&mut self, name: &str) -> Result<(), Hold> {
        let Some(volume) = self.read_volume(name).await? else { return Ok(()) };
        if volume.claim_uid() == Some(&self.uid) {
            self.account_for(&volume);
            return Err(Hold::SERVED);
        }
        let mut warning = format!("the PV {name} exists, and is not this claim's; create the claim again");
        if self.base.config.naming.uid_length.is_some() {
            warning += ", and raise --volume-name-uuid-length so that names do not collide";
        }
        Err(Hold::invalid(warning))
    }

    pub(super) async fn read_volume(&self, name: &str) -> Result<Option<Volume>, Hold> {
        self.listen(Topic::VolumeDeleted(digest(name)));
        let read = self.base.api.get::<Volume>(&Key::global(name)).await;
        read.map_err(|error| Hold::api(format_args!("cannot tell whether the PV {name} exists"), &error))
    }

    /// A volume that is started now can be made, recorded and saved.
    pub(super) fn require_means(&self) -> Result<(), Hold> {
        let journal = &self.tenure.journal;
        if !self.base.rights.are_basics_asked() {
            self.listen(Topic::Rights);
            return Err(Hold::quiet(Waiting::Queued, Next::IDLE));
        }
        if journal.is_loading() {
            return Err(Hold::quiet(Waiting::Journal, Next::IDLE));
        }
        if self.base.rights.lacks("create", Kind::Volume) {
            let warning = "the provisioner may not create persistentvolumes, so it starts no volume; its \
                           administrator can get the missing rule from `csi-provisioner doctor`";
            return Err(Hold::failed(Waiting::Rights, warning).then(Next::IDLE));
        }
        if let Some(cause) = journal.availability().outage() {
            self.do_without_journal(cause)?;
        }
        self.session().map(drop)
    }

    pub(super) fn do_without_journal(&self, cause: &str) -> Result<(), Hold> {
        if self.base.config.journal != JournalMode::Required {
            return Ok(());
        }
        let warning =
            format!("no volume is started, since --journal=required and the journal is out of use: {cause}");
        Err(Hold::polled(Waiting::Journal, warning))
    }

    pub(super) fn session(&self) -> Result<Rc<dyn Session>, Hold> {
        self.listen(Topic::DriverConnected);
        let down = |cause| {
            Hold::failed(Waiting::Driver, format!("waiting for the driver: {cause}")).then(Next::IDLE)
        };
        self.base.link.session().map_err(down)
    }

    pub(super) async fn look_again(&self) -> Result<(), Hold> {
        if self.tenure.journal.look_again().await {
            return Ok(());
        }
        Err(Hold::polled(Waiting::Api, "the journal cannot be read, so the request has to wait"))
    }

    /// The intent's claim, read afresh. `None` if it is gone or bound.
    pub(super) async fn read_unbound_claim(&self, intent: &Intent) -> Result<Option<Claim>, Hold> {
        let read = self.base.api.get::<Claim>(&intent.claim).await;
        let claim = read.map_err(|error| Hold::api("cannot read the claim", &error))?;
        Ok(claim.filter(|claim| claim.metadata.uid == intent.claim_uid && claim.is_unbound()))
    }
}
