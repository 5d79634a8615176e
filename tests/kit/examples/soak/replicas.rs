//! The sidecars of one driver, restarted as a kubelet would, and killed if that is their lot.

use std::time::Instant;

use fastrand::Rng;
use testkit::{Sidecar, World};

use crate::{after, is_due};

/// Short timings, so that each minute holds many elections and retries.
const FLAGS: &[&str] = &[
    "--leader-election",
    "--leader-election-lease-duration=6s",
    "--leader-election-renew-deadline=4s",
    "--leader-election-retry-period=1s",
    "--timeout=5s",
    "--retry-interval-max=10s",
];

enum Replica {
    Running(Sidecar),
    DownUntil(Instant),
}

pub struct Replicas {
    rng: Rng,
    flags: Vec<String>,
    replicas: Vec<Replica>,
    next_kill: Option<Instant>,
    pub kills: u32,
    pub leader_kills: u32,
    /// Exits that nobody asked for.
    pub exits: u32,
}

impl Replicas {
    pub fn start(world: &World, flags: &[String], killed: bool, mut rng: Rng) -> Self {
        let count = if killed { 2 } else { 1 };
        let mut this = Self {
            replicas: (0..count).map(|_| Replica::DownUntil(Instant::now())).collect(),
            next_kill: killed.then(|| after(&mut rng, 3, 8)),
            flags: flags.to_vec(),
            rng,
            kills: 0,
            leader_kills: 0,
            exits: 0,
        };
        this.restart_when_due(world);
        this
    }

    fn running(&self) -> impl Iterator<Item = (usize, &Sidecar)> {
        self.replicas.iter().enumerate().filter_map(|(index, replica)| match replica {
            Replica::Running(sidecar) if sidecar.is_alive() => Some((index, sidecar)),
            _ => None,
        })
    }

    /// Kills the leader, or else any replica, at least every 8 s: over 200 times in half an hour.
    pub fn kill_when_due(&mut self) {
        if !self.next_kill.is_some_and(is_due) {
            return;
        }
        let leads = |sidecar: &Sidecar| sidecar.metric("leader_election_master_status", &[]) == Some(1.0);
        let Some((leading, index)) = self.running().map(|(index, sidecar)| (leads(sidecar), index)).max()
        else {
            return;
        };
        // A quick restart takes its Lease back. A slow one lets the standby take over.
        let back =
            if self.rng.u8(..4) == 0 { after(&mut self.rng, 7, 10) } else { after(&mut self.rng, 0, 2) };
        if let Replica::Running(victim) =
            std::mem::replace(&mut self.replicas[index], Replica::DownUntil(back))
        {
            victim.kill();
        }
        self.kills += 1;
        self.leader_kills += u32::from(leading);
        self.next_kill = Some(after(&mut self.rng, 3, 8));
    }

    pub fn restart_when_due(&mut self, world: &World) {
        for replica in &mut self.replicas {
            match replica {
                Replica::Running(sidecar) if !sidecar.is_alive() => {
                    println!("A sidecar of {} ended by itself:\n{}", world.name, sidecar.log_tail(3));
                    self.exits += 1;
                    *replica = Replica::DownUntil(after(&mut self.rng, 5, 10));
                }
                Replica::DownUntil(back) if is_due(*back) => {
                    *replica = Replica::Running(world.sidecar().args(FLAGS).args(&self.flags).start());
                }
                _ => {}
            }
        }
    }

    pub fn heap_mib(&self) -> Option<f64> {
        self.running().find_map(|(_, sidecar)| sidecar.anonymous_mib())
    }
}
