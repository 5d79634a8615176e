//! Ends a process after so many actions, so that crashes fall between any two of them.

use std::cell::Cell;

use crate::runtime::Signal;

#[derive(Default)]
pub struct Fuse {
    left: Cell<Option<u32>>,
    blown: Signal,
}

impl Fuse {
    /// `None` lets the process live. A fuse that has blown stays so.
    pub fn set(&self, actions: Option<u32>) {
        if !self.is_blown() {
            self.left.set(actions);
            self.blown.raise();
        }
    }

    /// Before and after each action.
    pub async fn burn(&self) {
        self.left.set(self.left.get().map(|left| left.saturating_sub(1)));
        if self.is_blown() {
            self.blown.raise();
            std::future::pending().await
        }
    }

    pub async fn until_blown(&self) {
        self.blown.until(|| self.is_blown()).await;
    }

    fn is_blown(&self) -> bool {
        self.left.get() == Some(0)
    }
}
