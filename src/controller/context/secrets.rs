//! Reads the Secrets that claims need. No watch reports a Secret, so those who wait for the same one share a poll.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Context, Trigger};
use crate::cluster::{ApiError, ApiResult, ErrorKind};
use crate::model::config::RateLimit;
use crate::model::{Key, Secret, SecretReference, digest};
use crate::runtime::{Requeue, Signal};

/// The poll's shortest pause, and for how long a refusal also serves a claim that has not asked before.
const MOMENT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct UnreadableSecrets {
    by_key: RefCell<BTreeMap<Key, Unreadable>>,
    added: Signal,
}

struct Unreadable {
    error: ApiError,
    /// The UIDs of the claims that have been given the error.
    told: BTreeSet<Rc<str>>,
    since: Instant,
    read: Instant,
}

/// After a final error, the claim is woken when the answer changes.
pub async fn read(cx: &Context, uid: &Rc<str>, reference: &SecretReference) -> ApiResult<Secret> {
    let (key, secrets) = (Key::new(&reference.namespace, &reference.name), &cx.unreadable_secrets.by_key);
    let known = secrets.borrow().get(&key).and_then(|known| {
        (known.told.contains(uid) || known.read.elapsed() < MOMENT).then(|| known.error.clone())
    });
    let outcome = match known {
        Some(error) => Err(error),
        None => ask(cx, &key).await,
    };
    if let Some(known) = secrets.borrow_mut().get_mut(&key) {
        known.told.insert(uid.clone());
        cx.claims.wake_on(uid, Trigger::Secret(digest(&key)));
    }
    outcome
}

/// Never returns.
pub async fn poll(cx: &Context) {
    let secrets = &cx.unreadable_secrets;
    // Many Secrets take half of the rate limit at most.
    let spacing = match cx.clients.config.api_rate {
        RateLimit::Bucket { per_second, .. } => Duration::from_secs_f64(2.0 / per_second),
        RateLimit::Unlimited => Duration::ZERO,
    };
    loop {
        secrets.added.until(|| !secrets.by_key.borrow().is_empty()).await;
        let key = most_overdue(&secrets.by_key.borrow(), Instant::now());
        let Some(key) = key else {
            sleep(MOMENT).await;
            continue;
        };
        if !cx.claims.is_awaited(&Trigger::Secret(digest(&key))) {
            secrets.by_key.borrow_mut().remove(&key);
            continue;
        }
        if let Some(known) = secrets.by_key.borrow_mut().get_mut(&key) {
            known.told.retain(|uid| cx.wanted_claim(uid).is_some());
        }
        _ = ask(cx, &key).await;
        sleep(spacing).await;
    }
}

/// The pauses double, like those between retries. When the poll falls behind, that lets a Secret which has just been
/// missed go before those which have been missing for long.
fn most_overdue(secrets: &BTreeMap<Key, Unreadable>, now: Instant) -> Option<Key> {
    let pause = |it: &Unreadable| (it.read - it.since).max(MOMENT);
    let lateness = |it: &Unreadable| (now - it.read).div_duration_f64(pause(it));
    let due = secrets.iter().filter(|(_, it)| now - it.read >= pause(it).min(Requeue::LONGEST_POLL));
    due.max_by(|(_, a), (_, b)| lateness(a).total_cmp(&lateness(b))).map(|(key, _)| key.clone())
}

async fn ask(cx: &Context, key: &Key) -> ApiResult<Secret> {
    let Key { namespace, name } = key.clone();
    let outcome = cx.clients.api.secret(&SecretReference { name, namespace }).await;
    let (secrets, now) = (&mut *cx.unreadable_secrets.by_key.borrow_mut(), Instant::now());
    match (&outcome, secrets.get_mut(key)) {
        (Err(error), Some(known))
            if error.kind == known.error.kind || error.kind == ErrorKind::Unavailable =>
        {
            known.read = now;
        }
        (Err(error), _) if error.kind != ErrorKind::Unavailable => {
            let unreadable =
                Unreadable { error: error.clone(), told: BTreeSet::new(), since: now, read: now };
            secrets.insert(key.clone(), unreadable);
            cx.unreadable_secrets.added.raise();
            cx.claims.notify(&Trigger::Secret(digest(key)));
        }
        _ => {
            secrets.remove(key);
            cx.claims.notify(&Trigger::Secret(digest(key)));
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_has_just_been_missed_is_asked_for_before_older_ones() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let secrets = [("old", 0, 600), ("new", 999, 999)].map(|(name, since, read)| {
            let (error, told) = (ApiError::new(ErrorKind::NotFound, ""), BTreeSet::new());
            (Key::new("default", name), Unreadable { error, told, since: at(since), read: at(read) })
        });
        let secrets = BTreeMap::from(secrets);
        let next = |seconds| most_overdue(&secrets, at(seconds)).unwrap().name;
        assert_eq!([next(999), next(1000)], ["old", "new"]);
    }
}
