//! An intent's states. It is opened, and repeated until the driver's answer is final. On the way it may be
//!
//! - **parked**: its request cannot be rebuilt, or may be crashing the driver;
//! - **superseded**: an operator has changed what it rests on, and the claim goes on with a new request;
//! - **refused**: a final error followed an unanswered call, and the claim goes on with a new request.
//!
//! The last two end when the claim gets a volume in the same place. Otherwise their volume is **unconfirmed**.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;
use tonic::Code;
use tracing::{info, warn};

use super::inputs::{self, Prepared};
use super::{OVERTAKEN, Uid, report};
use crate::controller::context::{Context, Trigger, Wait, history};
use crate::journal::page::{IntentStatus, Record};
use crate::journal::{Closing, IntentId};
use crate::model::{CallError, Claim, Class, Kind, Pv, Reason, Secret, digest};
use crate::plan::intent::{Intent, Parameters};
use crate::plan::proof::{self, Lacking, OLDEST, Version};
use crate::plan::recovery::{self, Difference};
use crate::plan::volume::CreatedVolume;
use crate::plan::{deletion, secrets, topology};
use crate::runtime::Requeue;

/// For a replay to show that an intent's PV has been and gone, which saves making its volume again.
const LONGEST_REPLAY: Duration = Duration::from_secs(10);

/// An intent, with the parts of its request that no page stores.
pub struct Request {
    pub id: IntentId,
    pub intent: Rc<Intent>,
    pub parameters: Parameters,
    /// As last read, for when the Secret is gone.
    pub secret: RefCell<Secret>,
    /// `None` if another process opened the intent.
    pub opened: Option<Instant>,
    /// How many times this process has sent the request.
    pub calls: Cell<u32>,
    /// The class and the claim's node with which the request was last found to be the right one.
    basis: RefCell<Option<(Rc<Class>, Option<String>)>>,
    /// It has taken over from a later request, which the driver has refused too.
    is_gone_back_to: Cell<bool>,
    is_closed: Cell<bool>,
}

/// What this process knows of one claim's intents.
#[derive(Default)]
pub struct Requests {
    known: Vec<Rc<Request>>,
    /// Since when an intent from another process has waited for the replay.
    adopted: Option<Instant>,
    /// Until when a request that may be crashing the driver is parked.
    parked: Option<Instant>,
    /// Someone else has closed a request of ours, and may have served the claim.
    was_dropped: bool,
}

impl Request {
    fn new(
        id: IntentId,
        intent: Rc<Intent>,
        parameters: Parameters,
        secret: Secret,
        opened: Option<Instant>,
    ) -> Rc<Self> {
        let (calls, basis, is_gone_back_to, is_closed) = Default::default();
        Rc::new(Self {
            id,
            intent,
            parameters,
            secret: RefCell::new(secret),
            opened,
            calls,
            basis,
            is_gone_back_to,
            is_closed,
        })
    }

    /// The request may have reached the driver.
    pub fn is_sent(&self) -> bool {
        self.calls.get() > 0 || self.opened.is_none()
    }

    /// This process has not closed it.
    pub fn is_open(&self) -> bool {
        !self.is_closed.get()
    }

    pub fn close(&self, cx: &Context, closing: Closing) {
        self.is_closed.set(true);
        cx.journal.close(&self.id, closing);
    }

    /// What the driver has returned for it may be gone, and must not be acted on in a later pass.
    pub fn close_as_unconfirmed(&self, cx: &Context, cause: &str) {
        self.is_closed.set(true);
        match cx.journal.get(&self.id) {
            Some(_) => mark_unconfirmed(cx, &self.id, cause),
            // Another pod has closed the intent, and knows nothing of our call.
            None => cx.clients.warn_of_orphan(&self.intent, cause),
        }
    }
}

impl Requests {
    fn get(&self, record: &Record) -> Option<Rc<Request>> {
        self.known
            .iter()
            .find(|request| request.id == IntentId::of(record) && request.intent == record.intent)
            .cloned()
    }

    pub fn any_intent(&self) -> Option<Rc<Intent>> {
        self.known.first().map(|request| request.intent.clone())
    }
}

/// The claim has had no other request, whose volume someone may have used since.
pub fn is_only_request(cx: &Context, uid: &Uid, requests: &Requests) -> bool {
    !requests.was_dropped && cx.journal.of_claim(uid).len() == 1
}

/// Nothing suggests that a claim which the cache shows as unbound has had a volume.
pub fn trusts_cache(cx: &Context, intent: &Intent) -> bool {
    cx.watchers.claims.is_healthy()
        && !cx.history.borrow().may_have_served(&intent.claim_uid, &intent.claim, &intent.volume)
}

/// Whoever finds an intent acts on it, so none should be stored for a claim that has had its volume.
pub async fn open(
    cx: &Context,
    uid: &Uid,
    prepared: Prepared,
    class: Rc<Class>,
    requests: &mut Requests,
) -> Result<Rc<Request>, Wait> {
    let Prepared { mut intent, parameters, secret, .. } = prepared;
    let is_unchanged = |claim: &Claim| {
        recovery::is_waiting(claim, &intent) && claim.selected_node() == intent.node.as_deref()
    };
    if !trusts_cache(cx, &intent) {
        inputs::fresh_claim(cx, &intent).await?.filter(is_unchanged).ok_or(OVERTAKEN)?;
    }
    if cx.journal.current(uid).is_some() || cx.wanted_claim(uid).is_none() {
        return Err(OVERTAKEN);
    }
    let has_name = |other: &Record| {
        other.intent.volume == intent.volume && other.status.is_current() && other.status.parked.is_none()
    };
    if cx.clients.config.naming.uid_length.is_some() && !cx.journal.records(has_name).is_empty() {
        cx.claims.wake_on(uid, Trigger::Intent(digest(&intent.volume)));
        let warning = format!(
            "another claim is being given the volume name {}; raise --volume-name-uuid-length",
            intent.volume
        );
        return Err(Wait::failed(Reason::Invalid, warning));
    }
    intent.since = Some(cx.history.borrow().since(uid, &intent.claim).unwrap_or(OLDEST));
    let intent = Rc::new(intent);
    let request =
        Request::new(cx.journal.open(intent.clone()), intent, parameters, secret, Some(Instant::now()));
    request.basis.replace(Some((class, request.intent.node.clone())));
    requests.known.push(request.clone());
    Ok(request)
}

/// The PV with the intent's name and claim: one that exists, or one that the history shows to have ended the claim's wait.
pub async fn saved_pv(
    cx: &Context,
    uid: &Uid,
    record: &Record,
    requests: &mut Requests,
) -> Result<Option<Rc<Pv>>, Wait> {
    let intent = &record.intent;
    cx.replays.ask();
    if !cx.watchers.volumes.is_current() || cx.cache.borrow().volumes.has_name(&intent.volume) {
        let pv = inputs::fresh_pv(cx, uid, &intent.volume).await?.filter(|pv| intent.is_for(pv));
        if pv.is_some() {
            return Ok(pv.map(Rc::new));
        }
    }
    let is_sent_here =
        record.status.is_current() && requests.get(record).is_some_and(|it| it.calls.get() > 0);
    if cx.wanted_claim(uid).is_some() || is_sent_here {
        return Ok(None);
    }
    // A PV says nothing of a request made after it went: while its claim still waited, or by a later process.
    let asked_until = cx.history.borrow().deleted_unbound(uid).max(record.status.repeated_at);
    let seen = cx.replays.seen_pv(intent).filter(|pv| {
        cx.history.borrow().saw_claim_deleted(uid)
            && proof::version(&pv.metadata.resource_version) > asked_until
    });
    let waited = requests.adopted.get_or_insert_with(Instant::now).elapsed();
    if seen.is_none() && waited < LONGEST_REPLAY && !history::is_replay_idle(cx, intent) {
        return Err(Wait::quiet(Reason::Queued, Requeue::After(waited.max(Duration::from_millis(200)))));
    }
    Ok(seen)
}

/// Stored before the request is sent, for `saved_pv` in the next process.
pub fn note_repeat(cx: &Context, uid: &Uid, request: &Request) {
    let is_news = request.calls.get() == 0 || cx.history.borrow().saw_pv(&request.intent.volume);
    if is_news && cx.wanted_claim(uid).is_none() {
        let version = cx.history.borrow().reached(Kind::Pv).unwrap_or(Version::MAX);
        cx.journal.update(&request.id, |status| status.repeated_at = Some(version));
    }
}

/// How the request that a waiting claim would make now differs from this one. A missing class or Secret is no difference.
pub async fn difference(
    cx: &Context,
    uid: &Uid,
    record: &Record,
    requests: &Requests,
) -> Result<Option<Difference>, Wait> {
    let (intent, request, config) = (&record.intent, requests.get(record), &cx.clients.config);
    let claim = match cx.wanted_claim(uid) {
        Some(claim) => Some(claim),
        // The cache lacks it if it is another node's now, or not yet listed, or if the intent is forged.
        None if config.node.is_some() || request.is_none() => {
            inputs::fresh_claim(cx, intent).await?.map(Rc::new)
        }
        None => None,
    };
    let Some(claim) = claim.filter(|claim| recovery::is_waiting(claim, intent)) else { return Ok(None) };
    let class = inputs::class(cx, uid, &intent.class)?;
    let basis = class.clone().map(|class| (class, claim.selected_node().map(str::to_owned)));
    let is_same_basis = request.as_ref().is_some_and(|request| *request.basis.borrow() == basis);
    let is_gone_back_to = request.as_ref().is_some_and(|request| request.is_gone_back_to.get());
    match recovery::differs_from_claim(intent, &claim, config) {
        Some(Difference::Node | Difference::AttributesClass) if is_same_basis && is_gone_back_to => {}
        Some(difference) => return Ok(Some(difference)),
        None if !cx.clients.ownership.wants(&claim) => return Ok(Some(Difference::Claim)),
        None => {}
    }
    // A template can take the Secret's name from the claim's annotations.
    if let Some(class) = class.as_ref().filter(|_| !is_gone_back_to)
        && let Some(metadata) = inputs::for_templates(cx, uid, &claim, class).await?
        && secrets::resolve(&class.parameters, &intent.volume, &metadata)
            .is_ok_and(|now| now != intent.secrets)
    {
        return Ok(Some(Difference::Secrets));
    }
    let Some(class) = class.filter(|_| !is_same_basis) else { return Ok(None) };
    let Ok(class) = cx.clients.ownership.translate(&class) else { return Ok(Some(Difference::Parameters)) };
    let difference = recovery::unfit_class(intent, &class, &cx.clients.ownership)
        .or(recovery::differs_in_options(intent, &class, config));
    if difference.is_some() {
        return Ok(difference);
    }
    match inputs::parameters(cx, intent, &class).await {
        Ok(parameters) if intent.request_digest(&parameters) == intent.digest => {
            request.inspect(|request| _ = request.basis.replace(basis));
            Ok(None)
        }
        Err(wait) if !wait.reason.is_invalid() => Ok(None),
        _ => Ok(Some(Difference::Parameters)),
    }
}

/// Why a request with a data source must not be repeated, if its claim has stopped waiting.
pub async fn may_overwrite(
    cx: &Context,
    uid: &Uid,
    record: &Record,
    requests: &Requests,
) -> Result<Option<Lacking>, Wait> {
    let intent = &record.intent;
    if intent.data_source.is_none() || cx.wanted_claim(uid).is_some() {
        return Ok(None);
    }
    let claim = inputs::fresh_claim(cx, intent).await?;
    if claim.as_ref().is_some_and(|claim| recovery::is_waiting(claim, intent)) {
        return Ok(None);
    }
    let found = inputs::related_pvs(cx, intent, &[]).await?;
    let is_recovered = requests.get(record).is_none_or(|request| request.opened.is_none());
    let recovered_under = is_recovered.then_some(&cx.clients.config.naming);
    Ok(recovery::check_copy(intent, recovered_under, claim.as_ref(), &found.pvs, &cx.history.borrow()).err())
}

pub fn supersede(cx: &Context, record: &Record, difference: Difference) {
    let message =
        format!("the request for volume {} is superseded, since {difference}", record.intent.volume);
    report::caution(cx, &record.intent, &format!("{message}. The claim goes on with a new one"));
    set_aside(cx, &IntentId::of(record), |status| status.superseded = true);
}

pub fn mark_refused(cx: &Context, request: &Request) {
    let intent = &request.intent;
    warn!(volume = intent.volume, claim = %intent.claim, "A volume may be orphaned unless its claim gets it");
    set_aside(cx, &request.id, |status| status.refused = true);
}

/// One record is enough for any number of equal requests.
fn set_aside(cx: &Context, id: &IntentId, mark: fn(&mut IntentStatus)) {
    let Some(Record { intent, .. }) = cx.journal.get(id) else { return };
    let is_equal = |other: &Record| {
        IntentId::of(other) != *id && !other.status.is_current() && other.intent.digest == intent.digest
    };
    cx.journal
        .of_claim(&intent.claim_uid)
        .iter()
        .filter(|it| is_equal(it))
        .for_each(|it| cx.journal.close(&IntentId::of(it), Closing::Final));
    cx.journal.update(id, |status| {
        (status.parked, status.breaks) = (None, 0);
        mark(status);
    });
}

/// The driver has the name under other parameters, so the latest earlier request that can be rebuilt takes over.
pub async fn go_back(
    cx: &Context,
    uid: &Uid,
    request: &Request,
    was_in_progress: bool,
    requests: &mut Requests,
) -> Option<Rc<Request>> {
    let is_earlier = |it: &&Record| {
        !it.status.is_current()
            && cx.wanted_claim(uid).is_some_and(|claim| {
                let difference = recovery::differs_from_claim(&it.intent, &claim, &cx.clients.config);
                matches!(difference, None | Some(Difference::Node | Difference::AttributesClass))
            })
            && it.intent.digest != request.intent.digest
    };
    if request.is_gone_back_to.get() {
        return None;
    }
    for record in cx.journal.of_claim(uid).iter().rev().filter(is_earlier) {
        let Ok(earlier) = rebuild(cx, uid, record, requests).await else { continue };
        if was_in_progress {
            set_aside(cx, &request.id, |status| status.superseded = true);
        } else {
            request.close(cx, Closing::NothingMade);
        }
        earlier.is_gone_back_to.set(true);
        let basis = request.basis.borrow().clone();
        earlier.basis.replace(basis);
        cx.journal.update(&earlier.id, |status| (status.superseded, status.refused) = (false, false));
        info!(
            volume = request.intent.volume,
            "The driver has the volume of an earlier request, so that is repeated"
        );
        return Some(earlier);
    }
    None
}

/// Counts the calls in a row that the connection broke under. Such a call keeps its backoff when the driver is back.
pub fn count_break(
    cx: &Context,
    uid: &Uid,
    request: &Request,
    error: Option<&CallError>,
    is_break: bool,
) -> Result<(), Wait> {
    let breaks = match (cx.journal.get(&request.id).map_or(0, |record| record.status.breaks), error) {
        (breaks, _) if is_break => breaks.saturating_add(1),
        (breaks, Some(error)) if !error.from_driver && error.code == Code::DeadlineExceeded => breaks,
        _ => 0,
    };
    cx.journal.update(&request.id, |status| status.breaks = breaks);
    if !is_break && error.is_some() {
        cx.claims.wake_on(uid, Trigger::DriverConnected);
    }
    if is_break && breaks >= IntentStatus::MOST_BREAKS { Err(OVERTAKEN.then(Requeue::SOON)) } else { Ok(()) }
}

/// A live claim's request is tried again after the longest retry interval, and a deleted one's only on command.
pub fn park_if_crashing(
    cx: &Context,
    uid: &Uid,
    record: &Record,
    requests: &mut Requests,
) -> Result<(), Wait> {
    let (breaks, volume) = (record.status.breaks, &record.intent.volume);
    if breaks < IntentStatus::MOST_BREAKS {
        requests.parked = None;
        return Ok(());
    }
    let longest = cx.clients.config.retry.longest;
    // Spread, or a request that was only in flight beside the crashing one would be so every time.
    let until = || Instant::now() + longest.mul_f64(1.0 + fastrand::f64() / 4.0);
    let left = requests.parked.get_or_insert_with(until).saturating_duration_since(Instant::now());
    let (requeue, end) = match cx.wanted_claim(uid) {
        Some(_) if left.is_zero() => {
            requests.parked = None;
            return Ok(());
        }
        Some(_) => (Requeue::After(left), format!("It is tried again in about {longest:?}, or")),
        None => (Requeue::IDLE, "It is tried again only".into()),
    };
    let cause =
        format!("it may be crashing the driver, whose connection broke under it {breaks} times in a row");
    Err(park(cx, record, &cause, &format!("{end} after `csi-provisioner intents retry {volume}`"))
        .then(requeue))
}

/// The request to repeat. If it cannot be rebuilt, the intent is parked until it can.
pub async fn resume(
    cx: &Context,
    uid: &Uid,
    record: &Record,
    requests: &mut Requests,
) -> Result<Rc<Request>, Wait> {
    if requests.get(record).is_some() {
        inputs::connection(cx, uid)?;
    }
    match rebuild(cx, uid, record, requests).await {
        Ok(request) => {
            cx.journal.update(&request.id, |status| status.parked = None);
            Ok(request)
        }
        Err(Wait { reason, warning: Some(cause), requeue }) if reason != Reason::Api => {
            Err(park(cx, record, &cause, "It resumes when that is put right").then(requeue))
        }
        Err(wait) => Err(wait),
    }
}

async fn rebuild(
    cx: &Context,
    uid: &Uid,
    record: &Record,
    requests: &mut Requests,
) -> Result<Rc<Request>, Wait> {
    let (intent, ownership) = (&record.intent, &cx.clients.ownership);
    if let Some(request) = requests.get(record) {
        if let Ok(secret) = inputs::secret(cx, intent).await {
            request.secret.replace(secret);
        }
        return Ok(request);
    }
    let unfit = |cause: String| Wait::failed(Reason::Invalid, cause).then(Requeue::IDLE);
    let differs = |difference: Difference| unfit(format!("{difference} (storageclass {})", intent.class));
    let class = inputs::class(cx, uid, &intent.class)?;
    let class = ownership
        .translate(&class.ok_or_else(|| unfit(format!("its storageclass {} is gone", intent.class)))?)?;
    recovery::unfit_class(intent, &class, ownership).map_or(Ok(()), |difference| Err(differs(difference)))?;
    let (secret, parameters) = inputs::secret_and_parameters(cx, intent, &class).await?;
    if intent.request_digest(&parameters) != intent.digest {
        let requeue = if intent.attributes_class.is_some() { Requeue::Poll } else { Requeue::IDLE };
        return Err(differs(Difference::Parameters).then(requeue));
    }
    info!(volume = intent.volume, claim = %intent.claim, "Resuming a request from the journal");
    let request = Request::new(IntentId::of(record), intent.clone(), parameters, secret, None);
    requests.known.push(request.clone());
    Ok(request)
}

fn park(cx: &Context, record: &Record, cause: &str, end: &str) -> Wait {
    let volume = &record.intent.volume;
    if record.status.parked.is_none() {
        warn!(volume, claim = %record.intent.claim, cause, "An intent is parked");
    }
    cx.journal.update(&IntentId::of(record), |status| status.parked = Some(cause.into()));
    let warning = format!(
        "volume {volume} may exist, and its request is parked: {cause}. {end}; to give the volume up instead, run \
         `csi-provisioner intents forget {volume} --yes`"
    );
    Wait::failed(Reason::Parked, warning)
}

/// Ends the superseded and refused intents of a claim that has a PV, or will make no further request.
pub async fn conclude_if_claim_is_over(cx: &Context, uid: &Uid, requests: &mut Requests) -> Result<(), Wait> {
    for record in cx.journal.of_claim(uid) {
        inputs::listed(cx, uid, &cx.watchers.claims)?;
        cx.claims.wake_on(uid, Trigger::ClaimOver(digest(uid)));
        let pv = saved_pv(cx, uid, &record, requests).await?;
        if pv.is_none() && cx.wanted_claim(uid).is_some() {
            continue;
        }
        let is_waiting = |claim: Claim| recovery::is_waiting(&claim, &record.intent);
        if pv.is_none() && inputs::fresh_claim(cx, &record.intent).await?.is_some_and(is_waiting) {
            // It is another node's now, and may yet come back. The cache does not follow it there.
            return Err(Wait::quiet(Reason::Elsewhere, Requeue::Retry));
        }
        conclude(cx, &record, pv.as_deref());
    }
    Ok(())
}

/// Closes an intent without a call if this PV is in the place that it asked for. Otherwise its volume is unconfirmed.
pub fn conclude(cx: &Context, record: &Record, pv: Option<&Pv>) {
    let ownership = &cx.clients.ownership;
    let cause = match pv {
        Some(pv) if ownership.fulfils(pv, &record.intent) => {
            return cx.journal.close(&IntentId::of(record), Closing::Final);
        }
        Some(pv) => elsewhere(&record.intent, &ownership.volume_id(pv).unwrap_or_default()),
        None if record.status.refused => {
            "its claim stopped waiting after a final error that followed an unanswered request".into()
        }
        None => "its claim stopped waiting after its request was superseded".into(),
    };
    mark_unconfirmed(cx, &IntentId::of(record), &cause);
}

/// The driver has returned a volume for the claim's current request, which tells what became of the earlier ones.
pub fn conclude_earlier(cx: &Context, current: &Intent, volume: &CreatedVolume) {
    let pv = volume.ordinary_pv(&current.reclaim_policy, false);
    for record in cx.journal.of_claim(&current.claim_uid).iter().filter(|record| !record.status.is_current())
    {
        if record.intent.digest == current.digest || cx.clients.ownership.fulfils(&pv, &record.intent) {
            cx.journal.close(&IntentId::of(record), Closing::Final);
        } else {
            mark_unconfirmed(cx, &IntentId::of(record), &elsewhere(&record.intent, &volume.id));
        }
    }
}

fn elsewhere(intent: &Intent, id_in_use: &str) -> String {
    let segment =
        intent.placement.as_ref().and_then(|placement| placement.preferred()).map(topology::describe);
    let node = intent.node.as_ref().map(|node| format!("node {node}"));
    let place = Vec::from_iter(segment.into_iter().chain(node)).join(", ");
    let place = if place.is_empty() { "under that name".into() } else { format!("in {place}") };
    format!("it was asked for {place}, but its claim got the volume {id_in_use}, which must stay")
}

pub fn mark_unconfirmed(cx: &Context, id: &IntentId, cause: &str) {
    let Some(record) = cx.journal.get(id) else { return };
    cx.clients.warn_of_orphan(&record.intent, cause);
    set_aside(cx, id, |_| {});
    cx.journal.update(id, |status| status.unconfirmed = Some(cause.into()));
}

/// Someone else has closed an intent that this process had sent: another pod, or an operator.
pub async fn warn_of_dropped(cx: &Context, uid: &Uid, requests: &mut Requests) {
    let dropped =
        Vec::from_iter(requests.known.extract_if(.., |request| cx.journal.get(&request.id).is_none()));
    for Request { intent, .. } in
        dropped.iter().filter(|it| it.calls.get() > 0 && it.is_open()).map(Rc::as_ref)
    {
        requests.was_dropped = true;
        let stays = |pv: Pv| intent.is_for(&pv) && !deletion::may_have_lost_volume(&pv);
        if !inputs::fresh_pv(cx, uid, &intent.volume).await.is_ok_and(|pv| pv.is_some_and(stays)) {
            cx.clients.warn_of_orphan(intent, "its intent was dropped while the request was unanswered");
        }
    }
}

/// Forgets the requests that are over, and sees to it that the claim is not done with while it has an intent.
pub fn end_pass(cx: &Context, uid: &Uid, requests: &mut Requests, wait: &Wait) -> Requeue {
    let records = cx.journal.of_claim(uid);
    requests.known.retain(|request| records.iter().any(|record| IntentId::of(record) == request.id));
    // A closing is taken back if another pod may have made the volume again.
    requests.known.iter().for_each(|request| request.is_closed.set(false));
    // Someone else may close it.
    if let Some(record) = records.iter().find(|record| record.status.is_current()) {
        cx.claims.wake_on(uid, Trigger::Intent(digest(&record.intent.volume)));
    }
    // Pods that overlapped can leave two intents, and the one must not wait for what the other is parked for.
    let is_another_due = wait.reason == Reason::Parked
        && records.iter().any(|record| record.status.is_current() && record.status.parked.is_none());
    let is_unfinished = wait.requeue == Requeue::Done && !records.is_empty();
    if is_another_due || is_unfinished { Requeue::Retry } else { wait.requeue }
}
