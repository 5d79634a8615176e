//! The whole sidecar, unchanged, in a simulated world with a virtual clock. One seed decides a history.
//!
//! `script` deals out what users do and what goes wrong. `api` and `driver` stand in for the API server and the
//! driver, and `audit` holds the promises. `docs/guarantees.md` lists what is injected and what is assumed.

mod api;
mod audit;
mod clock;
mod cloud;
mod controllers;
mod dice;
mod driver;
mod fuse;
mod listener;
mod objects;
mod process;
mod script;
mod store;
mod users;
mod world;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use self::audit::{Promise, Violation};
use crate::plan::safeguard::{DISABLED, Safeguard};

/// `FROM..TO`, or one seed, whose history is then printed.
const SEEDS_VARIABLE: &str = "SIMULATION_SEEDS";
const USUAL_SEEDS: Range<u64> = 0..2000;

/// What is taken away, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Handicap {
    None,
    NoJournal,
    Without(Safeguard),
}

fn history(seed: u64, handicap: Handicap, narrate: bool) -> Result<(), Violation> {
    fastrand::seed(seed);
    DISABLED.set(if let Handicap::Without(safeguard) = handicap { Some(safeguard) } else { None });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _listening = listener::listen(narrate);
    tokio::task::LocalSet::new().block_on(&runtime, script::play(handicap == Handicap::NoJournal))
}

/// Runs the histories on every core, and stops at the first that breaks a promise.
fn first_violation(seeds: Range<u64>, handicap: Handicap) -> Option<(u64, Violation)> {
    let next = AtomicU64::new(seeds.start);
    let search = || {
        let unplayed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let found = unplayed.take_while(|seed| *seed < seeds.end).find_map(|seed| {
            let outcome = std::panic::catch_unwind(|| history(seed, handicap, seeds.end - seeds.start == 1));
            Some((seed, outcome.unwrap_or_else(|_| Err(Promise::NoPanic.broken("see above"))).err()?))
        });
        next.store(seeds.end, Ordering::Relaxed);
        found
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let searches: Vec<_> = (0..cores).map(|_| scope.spawn(search)).collect();
        searches.into_iter().filter_map(|search| search.join().unwrap()).min_by_key(|(seed, _)| *seed)
    })
}

#[test]
fn every_history_keeps_the_promises() {
    let seeds = std::env::var(SEEDS_VARIABLE).map_or(USUAL_SEEDS, |text| {
        let number =
            |text: &str| text.parse().unwrap_or_else(|_| panic!("{SEEDS_VARIABLE} must be N or FROM..TO"));
        text.split_once("..")
            .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
    });
    if let Some((seed, violation)) = first_violation(seeds.clone(), Handicap::None) {
        panic!("seed {seed}: {violation:?}\nto see its history: hack/simulate.sh {seed}");
    }
    println!("{} histories kept every promise", seeds.count());
}

#[test]
fn a_seed_decides_the_whole_history() {
    let ending = |seed| (history(seed, Handicap::None, false), fastrand::u64(..));
    (0..20).for_each(|seed| assert_eq!(ending(seed), ending(seed), "seed {seed}"));
}

#[test]
fn it_notices_each_missing_defence() {
    use Safeguard::*;
    let safeguards = [FreshRead, SharedDisks];
    let handicaps =
        safeguards.map(|safeguard| (Handicap::Without(safeguard), &[Promise::NoDataDestroyed][..]));
    let without_journal = (Handicap::NoJournal, &[Promise::NoVolumeLost, Promise::RequestsStayPinned][..]);
    for (handicap, promises) in [without_journal].into_iter().chain(handicaps) {
        let found = first_violation(0..100_000, handicap);
        println!("{handicap:?}: {found:?}");
        assert!(found.is_some_and(|(_, violation)| promises.contains(&violation.promise)), "{handicap:?}");
    }
}
