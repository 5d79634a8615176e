//! Tells whoever waits that some shared state has changed.

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

#[derive(Default)]
pub struct Signal(Notify);

impl Signal {
    pub fn raise(&self) {
        self.0.notify_waiters();
    }

    /// Counts from this call, not from the first poll.
    pub fn raised(&self) -> Notified<'_> {
        self.0.notified()
    }

    pub async fn until(&self, mut holds: impl FnMut() -> bool) {
        self.until_some(|| holds().then_some(())).await;
    }

    pub async fn until_some<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(found) = look() {
                return found;
            }
            self.raised().await;
        }
    }
}
