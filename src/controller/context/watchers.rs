//! One feed for each kind that the view follows.

use std::time::Duration;

use crate::cluster::watcher::Watcher;
use crate::model::Kind;
use crate::model::config::Config;

pub struct Watchers {
    pub claims: Watcher,
    pub volumes: Watcher,
    pub classes: Watcher,
    pub attachments: Watcher,
    pub registrations: Watcher,
    pub nodes: Watcher,
    /// Between tries, for these and any other feed.
    pub longest_delay: Duration,
}

impl Watchers {
    pub fn new(config: &Config) -> Self {
        // With an instance on every node, a recovering API server must not be rushed.
        let longest_delay = Duration::from_secs(if config.node.is_some() { 30 } else { 3 });
        Self {
            claims: Watcher::new(Kind::Claim, longest_delay),
            volumes: Watcher::new(Kind::Pv, longest_delay),
            classes: Watcher::new(Kind::Class, longest_delay),
            attachments: Watcher::new(Kind::Attachment, longest_delay),
            registrations: Watcher::new(Kind::CsiNode, longest_delay),
            nodes: Watcher::new(Kind::Node, longest_delay),
            longest_delay,
        }
    }

    pub fn all(&self) -> [&Watcher; 6] {
        [&self.claims, &self.volumes, &self.classes, &self.attachments, &self.registrations, &self.nodes]
    }
}
