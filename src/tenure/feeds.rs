//! One feed for each kind that the view follows.

use std::time::Duration;

use crate::cluster::feed::Feed;
use crate::config::Config;
use crate::model::Kind;

pub struct Feeds {
    pub claims: Feed,
    pub volumes: Feed,
    pub classes: Feed,
    pub attachments: Feed,
    pub registrations: Feed,
    pub nodes: Feed,
    /// Between tries, for these and any other feed.
    pub longest_delay: Duration,
}

impl Feeds {
    pub fn new(config: &Config) -> Self {
        // With an instance on every node, a recovering API server must not be rushed.
        let longest_delay = Duration::from_secs(if config.node.is_some() { 30 } else { 3 });
        Self {
            claims: Feed::new(Kind::Claim, longest_delay),
            volumes: Feed::new(Kind::Volume, longest_delay),
            classes: Feed::new(Kind::Class, longest_delay),
            attachments: Feed::new(Kind::Attachment, longest_delay),
            registrations: Feed::new(Kind::CsiNode, longest_delay),
            nodes: Feed::new(Kind::Node, longest_delay),
            longest_delay,
        }
    }

    pub fn all(&self) -> [&Feed; 6] {
        [&self.claims, &self.volumes, &self.classes, &self.attachments, &self.registrations, &self.nodes]
    }
}
