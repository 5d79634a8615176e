//! One history: a random mix of users and faults, then peace, then the audit.

mod faults;

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};
use tracing::trace;

use self::faults::{FAULTS, Fault};
use super::audit::Violation;
use super::dice::{chance, pick, seconds, some_time};
use super::process::Process;
use super::world::{Weather, World};
use super::{clock, controllers, objects, users};
use crate::model::Kind;
use crate::model::config::{Config, Election, JournalMode, RetryDelays};

/// Under the safety net of 15 minutes, so that a lost wake-up shows as a stall.
const LONGEST_RECOVERY: Duration = Duration::from_mins(12);
const HOSTS: [&str; 2] = ["one", "two"];

struct Script {
    world: Rc<World>,
    config: Config,
    is_forgiving: bool,
    sidecars: [Option<Process>; 2],
}

fn config(without_journal: bool) -> Config {
    let [lease_duration, renew_deadline, retry_period] = [40, 25, 15].map(Duration::from_secs);
    Config {
        election: fastrand::bool().then(|| Election {
            lease_duration,
            renew_deadline,
            retry_period,
            labels: [].into(),
        }),
        journal: if without_journal {
            JournalMode::Off
        } else {
            pick(&[(4, JournalMode::Auto), (1, JournalMode::Required)])
        },
        retry: RetryDelays { first: Duration::from_secs(1), longest: Duration::from_mins(1) },
        workers: pick(&[(1, 1), (3, 100)]),
        strict_topology: fastrand::bool(),
        ..Config::default()
    }
}

pub async fn play(without_journal: bool) -> Result<(), Violation> {
    clock::start();
    let world = Rc::new(World::default());
    objects::furnish(&world.store);
    spawn_local(controllers::run(world.clone()));
    world.weather.replace(Weather {
        api_trouble: pick(&[(2, 0.0), (2, 0.05), (1, 0.25)]),
        driver_trouble: pick(&[(1, 0.0), (2, 0.3), (2, 0.7)]),
        ..Weather::default()
    });
    // Each history has only some kinds of fault, so that the rare ones get to combine.
    let faults: Vec<_> =
        FAULTS.into_iter().filter(|(_, fault)| *fault == Fault::Crash || fastrand::bool()).collect();
    let mut script = Script {
        world,
        config: config(without_journal),
        is_forgiving: !without_journal,
        sidecars: [None, None],
    };
    script.start(0).await;
    for _ in 0..fastrand::u32(6..22) {
        if chance(0.35) {
            script.inject(pick(&faults)).await;
        } else {
            pick(&users::ACTIONS)(&script.world);
        }
        sleep(if chance(0.1) { seconds(20..45) } else { some_time(10.0) }).await;
        if chance(0.5) && script.sidecars.iter().flatten().all(Process::has_ended) {
            script.start(fastrand::usize(..2)).await;
        }
        if chance(0.15) {
            objects::furnish(&script.world.store);
        }
        script.world.audit.so_far()?;
    }
    script.make_peace().await
}

impl Script {
    async fn kill(&mut self, slot: usize) {
        if let Some(process) = self.sidecars[slot].take() {
            process.kill().await;
        }
    }

    async fn start(&mut self, slot: usize) {
        self.kill(slot).await;
        self.sidecars[slot] =
            Some(Process::start(&self.world, self.config.clone(), HOSTS[slot], self.is_forgiving));
    }

    fn any_sidecar(&self) -> Option<&Process> {
        fastrand::choice(Vec::from_iter(
            self.sidecars.iter().flatten().filter(|process| !process.has_ended()),
        ))
    }

    async fn make_peace(mut self) -> Result<(), Violation> {
        trace!("All faults stop");
        let world = self.world.clone();
        world.weather.take();
        objects::furnish(&world.store);
        world
            .store
            .objects(Kind::Attachment)
            .iter()
            .for_each(|(key, _)| world.store.delete(Kind::Attachment, key));
        self.sidecars.iter().flatten().for_each(|process| process.crash_after(None));

        // At rest twice in a row, further apart than any request or call can take.
        let (began, mut was_at_rest) = (Instant::now(), false);
        let verdict = loop {
            if self.any_sidecar().is_none() {
                self.start(0).await;
            }
            sleep(Duration::from_secs(if was_at_rest { 30 } else { 15 })).await;
            let verdict = world.audit.at_rest(&world);
            if verdict.is_ok() && was_at_rest || verdict.is_err() && began.elapsed() > LONGEST_RECOVERY {
                break verdict;
            }
            was_at_rest = verdict.is_ok();
        };
        self.kill(0).await;
        self.kill(1).await;
        verdict
    }
}
