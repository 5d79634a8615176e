//! Reads the sidecars' logs as an operator would, for the warnings that name a volume.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::{Debug, Write};
use std::pin::pin;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::{DefaultGuard, Interest};
use tracing::{Event, Level, Metadata, Subscriber};

use super::clock::age;

thread_local! {
    /// The volumes of which the log has said that they may be orphaned.
    pub static WARNED: RefCell<BTreeSet<String>> = RefCell::default();
    static SPEAKER: Cell<&'static str> = const { Cell::new("") };
}

struct Listener {
    narrates: bool,
}

pub fn listen(narrates: bool) -> DefaultGuard {
    WARNED.take();
    tracing::subscriber::set_default(Listener { narrates })
}

/// Puts a name before each line that `work` logs.
pub async fn speaking_as(name: &'static str, work: impl Future<Output = ()>) {
    let mut work = pin!(work);
    std::future::poll_fn(|context| {
        SPEAKER.set(name);
        let poll = work.as_mut().poll(context);
        SPEAKER.set("");
        poll
    })
    .await;
}

impl Subscriber for Listener {
    fn register_callsite(&self, _: &Metadata) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, site: &Metadata) -> bool {
        self.narrates || *site.level() == Level::WARN && site.fields().field("volume").is_some()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if self.narrates { LevelFilter::TRACE } else { LevelFilter::WARN })
    }

    fn event(&self, event: &Event) {
        let (mut line, mut volume) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => write!(line, "{value:?}").unwrap(),
            name => {
                write!(line, " {name}={value:?}").unwrap();
                if name == "volume" {
                    volume = format!("{value:?}").replace('"', "");
                }
            }
        });
        if *event.metadata().level() == Level::WARN && line.starts_with("A volume may be orphaned") {
            WARNED.with_borrow_mut(|warned| warned.insert(volume));
        }
        if self.narrates {
            println!("{:9.3} {:7} {line}", age().as_secs_f64(), SPEAKER.get());
        }
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
