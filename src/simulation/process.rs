//! One sidecar process. A crash drops its future, and with it all that it remembered.

use std::cell::OnceCell;
use std::rc::{Rc, Weak};

use tokio::task::{JoinHandle, spawn_local};
use tracing::trace;

use super::api::Connection;
use super::clock::now;
use super::driver::Socket;
use super::fuse::Fuse;
use super::listener;
use super::world::World;
use crate::cluster::election::Identity;
use crate::model::config::Config;
use crate::sidecar::{Environment, Sidecar};

pub struct Process {
    sidecar: Rc<Sidecar>,
    fuse: Rc<Fuse>,
    task: JoinHandle<()>,
}

impl Process {
    /// Unless `is_forgiven`, a volume that it starts without its journal counts as a leak like any other.
    pub fn start(world: &Rc<World>, config: Config, hostname: &'static str, is_forgiven: bool) -> Self {
        trace!(hostname, journal = ?config.journal, elects = config.election.is_some(), "Starting a sidecar");
        let (fuse, own) = (Rc::new(Fuse::default()), Rc::new(OnceCell::<Weak<Sidecar>>::new()));
        let backend = Rc::new(Connection { world: world.clone(), fuse: fuse.clone() });
        let seen = own.clone();
        let is_unjournaled = Rc::new(move || {
            let notes = seen.get().and_then(Weak::upgrade).unwrap().health.notes();
            is_forgiven && notes.iter().any(|note| note.contains("working from memory"))
        });
        let environment = Environment {
            election_backend: backend.clone(),
            capacity: None,
            backend,
            endpoint: Rc::new(Socket { world: world.clone(), fuse: fuse.clone(), is_unjournaled }),
            clock: now,
            hostname: hostname.into(),
            identity: Identity::fixed,
        };
        let sidecar = Rc::new(Sidecar::new(config, environment));
        own.set(Rc::downgrade(&sidecar)).unwrap();
        let (running, burning) = (sidecar.clone(), fuse.clone());
        let task = spawn_local(listener::speaking_as(hostname, async move {
            tokio::select! {
                biased;
                () = burning.until_blown() => trace!("Crashed"),
                outcome = running.run() => outcome.unwrap(),
            }
        }));
        Self { sidecar, fuse, task }
    }

    /// `None` lets it live.
    pub fn crash_after(&self, actions: Option<u32>) {
        self.fuse.set(actions);
    }

    pub fn terminate(&self) {
        self.sidecar.stop.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// Kills it, and passes on its panic if it had one.
    pub async fn kill(self) {
        self.crash_after(Some(0));
        self.task.await.unwrap();
    }
}
