//! Turns news from the journal, the driver and the access reviews into wake-ups.

use futures::FutureExt;

use super::{Context, Trigger};
use crate::journal::Notice;
use crate::model::Kind;
use crate::runtime::{digest, run_all};

impl Context {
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
                        self.notify(Trigger::Settled(digest(&intent.volume)));
                        if let Some(source) = intent.source() {
                            self.note_released(source.clone(), true);
                        }
                    }
                    Notice::Availability => self.notify(Trigger::Journal),
                }
            }
        }
    }

    async fn relay_driver(&self) {
        let driver = &self.clients.driver;
        loop {
            driver.changed.raised().await;
            if driver.is_up() {
                self.notify(Trigger::DriverConnected);
            }
        }
    }

    async fn relay_rights(&self) {
        let permissions = &self.clients.permissions;
        loop {
            let lacked_patch = permissions.lacks("patch", Kind::Pv);
            permissions.changed.raised().await;
            self.notify(Trigger::Permissions);
            // The view kept no note of the PVs that could not be given their finalizer.
            if lacked_patch && !permissions.lacks("patch", Kind::Pv) {
                self.watchers.volumes.list_again();
            }
        }
    }
}
