//! The Go sidecar's gauges for capacity. They exist only once they have been measured, so only with the feature on.

use std::sync::LazyLock;

use prometheus::Gauge;

use super::Publisher;
use crate::runtime::metrics::gauge;

static GAUGES: LazyLock<[Gauge; 3]> = LazyLock::new(|| {
    [
        gauge(
            "csistoragecapacities_desired_goal",
            "[ALPHA] Pairs of class and segment that should have an object.",
        ),
        gauge("csistoragecapacities_desired_current", "[ALPHA] Those pairs that have one."),
        gauge(
            "csistoragecapacities_obsolete",
            "[ALPHA] Objects that belong to no such pair, and are to be deleted.",
        ),
    ]
});

/// Brings the gauges up to date, for a scrape. A replica that does no work has no publisher.
pub fn measure(publisher: Option<&Publisher>) {
    publisher.inspect(|publisher| publisher.queue.measure());
    for (gauge, count) in GAUGES.iter().zip(publisher.and_then(counts).unwrap_or_default()) {
        gauge.set(count as f64);
    }
}

fn counts(publisher: &Publisher) -> Option<[usize; 3]> {
    let wanted = publisher.wanted()?;
    let (mut current, mut obsolete) = (0, 0);
    for (pair, objects) in publisher.inventory.borrow().counts() {
        if wanted.has(pair) {
            current += 1;
        } else {
            obsolete += objects;
        }
    }
    Some([wanted.count(), current, obsolete])
}
