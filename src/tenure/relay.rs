//! Turns news from the journal, the driver and the access reviews into wake-ups.

use futures::FutureExt;

use super::{Tenure, Topic};
use crate::journal::Notice;
use crate::model::Kind;
use crate::work::{digest, run_all};

impl Tenure {
    /// Never returns.
    pub async fn relay(&self) {
        let tasks = [
            self.relay_journal().boxed_local(),
            self.relay_driver().boxed_local(),
            self.relay_rights().boxed_local(),
        ];
        run_all(tasks).await;
    }

    async fn relay_journal(&self) {
        loop {
            for notice in self.journal.notices().await {
                match notice {
                    Notice::Adopted(intent) => self.claims.wake(intent.claim_uid.as_str().into()),
                    Notice::Gone(intent) => {
                        self.announce(Topic::Settled(digest(&intent.volume)));
                        if let Some(source) = intent.source() {
                            self.note_released(source.clone(), true);
                        }
                    }
                    Notice::Availability => self.announce(Topic::Journal),
                }
            }
        }
    }

    async fn relay_driver(&self) {
        let link = &self.base.link;
        loop {
            link.changed.raised().await;
            if link.is_up() {
                self.announce(Topic::DriverConnected);
            }
        }
    }

    async fn relay_rights(&self) {
        let rights = &self.base.rights;
        loop {
            let lacked_patch = rights.lacks("patch", Kind::Volume);
            rights.changed.raised().await;
            self.announce(Topic::Rights);
            // The view kept no note of the PVs that could not be given their finalizer.
            if lacked_patch && !rights.lacks("patch", Kind::Volume) {
                self.feeds.volumes.list_again();
            }
        }
    }
}
