//! What goes wrong in a history, beyond the weather.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::trace;

use super::Script;
use crate::cluster::Change;
use crate::cluster::election::holder;
const LONGEST_NEGLECT: std::time::Duration = std::time::Duration::from_mins(10);
use crate::journal::page::Page;
use crate::model::config::{Config, JournalMode};
use crate::model::{Key, Kind, Lease, Object};
use crate::simulation::audit::stored_intents;
use crate::simulation::dice::{chance, pick, seconds, some_time};
use crate::simulation::process::Process;
use crate::simulation::world::World;
use crate::simulation::{objects, users};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Crash,
    LongDowntime,
    Terminate,
    SecondSidecar,
    JournalLessSidecar,
    RestoredPage,
    ApiOutage,
    DriverRestart,
    StaleWatch,
    SecondThoughts,
    CutWatches,
    LostRight,
}

/// Each with its weight.
pub const FAULTS: [(u32, Fault); 12] = [
    (10, Fault::Crash),
    (2, Fault::LongDowntime),
    (2, Fault::Terminate),
    (3, Fault::SecondSidecar),
    (2, Fault::JournalLessSidecar),
    (2, Fault::RestoredPage),
    (2, Fault::ApiOutage),
    (2, Fault::DriverRestart),
    (4, Fault::StaleWatch),
    (1, Fault::SecondThoughts),
    (2, Fault::CutWatches),
    (2, Fault::LostRight),
];

async fn keep_after_a_while(world: &World) {
    sleep(seconds(30..80)).await;
    users::keep_everything(world);
    sleep(some_time(20.0)).await;
}

impl Script {
    pub(super) async fn inject(&mut self, fault: Fault) {
        trace!(?fault, "Injecting");
        let (world, now) = (self.world.clone(), Instant::now());
        match fault {
            Fault::Crash => self.crash_at_work(),
            Fault::LongDowntime => {
                self.crash_all().await;
                keep_after_a_while(&world).await;
                self.start(0).await;
            }
            Fault::SecondThoughts => _ = users::have_second_thoughts(&world).await,
            Fault::Terminate => self.any_sidecar().into_iter().for_each(Process::terminate),
            Fault::SecondSidecar => self.overlap().await,
            Fault::JournalLessSidecar => self.roll_back_and_forth().await,
            Fault::RestoredPage => self.restore_page().await,
            Fault::ApiOutage => {
                world.weather.borrow_mut().api_down_until = Some(now + seconds(1..50));
                world.store.cut_watches();
            }
            Fault::DriverRestart => {
                world.weather.borrow_mut().driver_down_until = Some(now + some_time(60.0));
                world.cloud.restart();
            }
            Fault::StaleWatch => {
                let kind = pick(&[
                    (4, Kind::Claim),
                    (4, Kind::Pv),
                    (1, Kind::Class),
                    (1, Kind::Node),
                    (1, Kind::CsiNode),
                ]);
                world.weather.borrow_mut().stalls.insert(kind, now + seconds(1..120));
            }
            Fault::CutWatches => {
                world.store.compacted.set(if fastrand::bool() { world.store.version() } else { 0 });
                world.store.cut_watches();
            }
            Fault::LostRight => self.revoke_a_right().await,
        }
    }

    fn crash_at_work(&self) {
        if let Some(process) = self.any_sidecar() {
            process.crash_after(Some(fastrand::u32(..10)));
            users::add_claim(&self.world);
        }
    }

    async fn crash_all(&mut self) {
        self.crash_at_work();
        sleep(some_time(5.0)).await;
        self.kill(0).await;
        self.kill(1).await;
    }

    /// Without an election both work. With one, deleting the Lease makes both lead for a while.
    async fn overlap(&mut self) {
        let idle = self.sidecars.iter().position(|process| process.as_ref().is_none_or(Process::has_ended));
        if let Some(slot) = idle {
            self.start(slot).await;
        }
        let lease = self
            .world
            .store
            .all::<Lease>()
            .into_iter()
            .find(|lease| !holder(lease).is_empty() && fastrand::bool());
        self.world
            .audit
            .had_overlap
            .set(self.world.audit.had_overlap.get() || self.config.election.is_none() || lease.is_some());
        if let Some(lease) = lease {
            self.world.store.delete(Kind::Lease, &Key::new(objects::NAMESPACE, lease.metadata.name.unwrap()));
        }
    }

    /// A sidecar that keeps no journal works for a while, as the Go sidecar would after a rollback.
    async fn roll_back_and_forth(&mut self) {
        self.crash_all().await;
        self.world.audit.had_blind_spell.set(true);
        let stranger = Process::start(
            &self.world,
            Config { journal: JournalMode::Off, ..self.config.clone() },
            "go",
            true,
        );
        keep_after_a_while(&self.world).await;
        stranger.kill().await;
        // Assumed: without an election, the way back takes longer than a page may go untended.
        if self.config.election.is_none() {
            sleep(LONGEST_NEGLECT).await;
        }
    }

    /// The page is deleted, and perhaps made again from a backup of any earlier moment.
    async fn restore_page(&mut self) {
        let world = self.world.clone();
        let backup = |(_, key, change): &(Kind, Key, Change<Object>)| match change {
            Change::Modified(Object::Lease(lease)) if !Page::read(lease).ok()?.records.is_empty() => {
                Some((key.clone(), lease.clone()))
            }
            _ => None,
        };
        let backups: Vec<_> = world.store.history.borrow().iter().filter_map(backup).collect();
        let Some((key, mut lease)) = fastrand::choice(backups) else { return };
        if fastrand::bool() {
            keep_after_a_while(&world).await;
            self.start(0).await;
        }
        stored_intents(&world).iter().for_each(|record| world.audit.uncover(&record.intent.volume));
        world.store.delete(Kind::Lease, &key);
        if chance(0.9) {
            lease.metadata.uid = None;
            world.store.put_object(Kind::Lease, key, Object::Lease(lease));
            // Its requests are stale, and may differ from later ones for the same claims.
            stored_intents(&world).iter().for_each(|record| world.audit.note_revived(&record.intent.volume));
        }
    }

    async fn revoke_a_right(&mut self) {
        let world = self.world.clone();
        let permissions = [
            (Some("create"), Kind::Pv),
            (Some("update"), Kind::Claim),
            (None, Kind::Secret),
            (None, Kind::Pv),
        ];
        if chance(0.9) {
            let is_restored = world.weather.borrow().forbidden.is_some();
            world.weather.borrow_mut().forbidden = fastrand::choice(permissions).filter(|_| !is_restored);
            return;
        }
        world.weather.borrow_mut().forbidden = Some((None, Kind::Lease));
        world.audit.had_blind_spell.set(true);
        for _ in 0..4 {
            // Assumed: no kept PV is removed in the ten minutes after the journal was last within reach.
            users::add_claim(&world);
            sleep(some_time(20.0)).await;
        }
        world.weather.borrow_mut().forbidden = None;
        sleep(Duration::from_secs(15)).await;
    }
}
