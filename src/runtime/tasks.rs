//! Runs futures side by side on one task. Each is polled only when it has been woken itself.

use std::convert::Infallible;

use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;

pub async fn finish_all<'a>(tasks: impl IntoIterator<Item = LocalBoxFuture<'a, ()>>) {
    FuturesUnordered::from_iter(tasks).collect::<()>().await;
}

/// For tasks that last until they are dropped.
pub async fn run_all<'a>(tasks: impl IntoIterator<Item = LocalBoxFuture<'a, ()>>) -> Infallible {
    finish_all(tasks).await;
    std::future::pending().await
}
