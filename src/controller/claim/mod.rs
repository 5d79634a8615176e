//! A claim's way to its PV, as a `Stage` with one step function.
//!
//! ```text
//! Examine ──► Record ──► Call ──► Save
//!  │  └► Recover ─┘        ├────► Discard
//!  └───────────────────────┴────► Reschedule
//! ```
//!
//! A step that cannot go on returns a `Hold`. From `Record` on there is an intent, and the next attempt resumes at
//! the same stage, whatever has become of the claim.

mod call;
mod examine;
mod hold;
mod orphan;
mod pause;
mod pin;
mod prepare;
mod preview;
mod race;
mod record;
mod recover;
pub mod release;
mod report;
mod require;
mod reschedule;
mod settle;
mod source;

use std::rc::Rc;

use tokio::sync::Mutex;
use tokio::time::Instant;

use self::hold::Hold;
use self::pin::Pin;
pub use self::preview::{Preview, preview};
use self::race::Race;
use crate::controller::context::{Clients, Context, Trigger};
use crate::journal::IntentId;
use crate::model::csi;
use crate::model::{Claim, Pv};
use crate::plan::intent::Intent;
use crate::runtime::Requeue;

#[derive(Default)]
enum Stage {
    #[default]
    Examine,
    /// The journal has an intent that this spell of work did not open.
    Recover(IntentId, Rc<Intent>),
    /// Nothing is sent until the intent is stored.
    Record(Rc<Pin>),
    Call(Rc<Pin>),
    Save(Rc<Pin>, Rc<Made>),
    /// The driver has made a volume that the claim cannot use, for this reason.
    Discard(Rc<Pin>, Rc<csi::Volume>, String),
    /// The selected node will not do, for this reason.
    Reschedule(String, String),
    /// No intent is open, and the next attempt starts afresh.
    Ended(Hold),
}

struct Made {
    reply: csi::Volume,
    volume: Pv,
}

/// What is remembered of a claim between attempts.
#[derive(Default)]
struct Memory {
    stage: Stage,
    race: Race,
    /// A request that went unanswered and then got a final error. CSI does not promise that it left no volume.
    unaccounted: Option<Rc<Intent>>,
}

/// What only one attempt may do at a time.
#[derive(Default)]
struct Turns {
    /// Asking for one PV by name before all are listed.
    lookup: Mutex<()>,
    /// Writing this node's name on a claim.
    bid: Mutex<()>,
}

struct Attempt<'a> {
    cx: &'a Context,
    clients: &'a Clients,
    turns: &'a Turns,
    uid: Rc<str>,
    /// As it was when the attempt began. `None` if it is gone, bound or not ours.
    claim: Option<Rc<Claim>>,
    /// The intent last worked on, which names the claim when that is gone.
    intent: Option<Rc<Intent>>,
    began: Instant,
    memory: Memory,
}

/// Returns once the queue is closed and the running attempts have ended.
pub async fn serve(cx: &Context) {
    let turns = Turns::default();
    let attempt = async |uid: Rc<str>, memory: Memory| {
        let mut attempt = Attempt::new(cx, &turns, uid, memory);
        (attempt.run().await, attempt.memory)
    };
    cx.claims.serve_with_memory(cx.clients.config.workers, &attempt).await;
}

impl<'a> Attempt<'a> {
    fn new(cx: &'a Context, turns: &'a Turns, uid: Rc<str>, memory: Memory) -> Self {
        let claim = cx.cache.borrow().claims.wanted(&uid).map(|row| row.claim.clone());
        Self { cx, clients: &cx.clients, turns, uid, claim, intent: None, began: Instant::now(), memory }
    }

    async fn run(&mut self) -> Requeue {
        let _right_of_way = self.clients.events.right_of_way();
        let mut stage = std::mem::take(&mut self.memory.stage);
        let hold = loop {
            if let Some(intent) = stage.intent() {
                self.intent = Some(intent.clone());
            }
            match self.step(&stage).await {
                Ok(next) => stage = next,
                Err(hold) => break hold,
            }
        };
        self.doubt_capacity(&stage, &hold);
        self.memory.stage = self.pause(stage, &hold);
        self.report(hold)
    }

    async fn step(&mut self, stage: &Stage) -> Result<Stage, Hold> {
        match stage {
            Stage::Examine => self.examine().await,
            Stage::Recover(ticket, intent) => self.recover(ticket, intent).await,
            Stage::Record(pin) => self.record(pin).await,
            Stage::Call(pin) => self.call(pin).await,
            Stage::Save(pin, made) => self.save(pin, made).await,
            Stage::Discard(pin, reply, cause) => self.discard(pin, reply, cause).await,
            Stage::Reschedule(node, cause) => Err(self.reschedule(node, cause).await),
            Stage::Ended(hold) => Err(hold.clone()),
        }
    }

    /// The view, as it is now, shows the claim as awaiting a volume from us.
    fn is_wanted(&self) -> bool {
        self.cx.cache.borrow().claims.wanted(&self.uid).is_some()
    }

    /// Empty if the claim is gone.
    fn claim_version(&self) -> &str {
        self.claim.as_ref().map_or("", |claim| &claim.metadata.resource_version)
    }

    fn wake_on(&self, trigger: Trigger) {
        self.cx.claims.wake_on(&self.uid, trigger);
    }
}

impl Stage {
    fn intent(&self) -> Option<&Rc<Intent>> {
        match self {
            Self::Recover(_, intent) => Some(intent),
            Self::Record(pin) | Self::Call(pin) | Self::Save(pin, _) | Self::Discard(pin, ..) => {
                Some(&pin.intent)
            }
            Self::Examine | Self::Reschedule(..) | Self::Ended(_) => None,
        }
    }
}
