//! Retry delays.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::model::config::RetryDelays;

/// The delay after a failure that `earlier` failures in a row came before.
///
/// The jitter is ours because backon's can double a delay, and so overshoot `--retry-interval-max`.
pub fn backoff(delays: RetryDelays, earlier: u32) -> Duration {
    let doubling = ExponentialBuilder::new().with_min_delay(delays.first).with_max_delay(delays.longest);
    let plain = doubling.without_max_times().build().nth(earlier.min(64) as usize).unwrap_or(delays.longest);
    let jitter = plain.min(delays.longest).mul_f64(fastrand::f64() / 10.0);
    if plain + jitter <= delays.longest { plain + jitter } else { plain.min(delays.longest) - jitter }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_and_never_passes_the_longest() {
        let delays = RetryDelays { first: Duration::from_secs(1), longest: Duration::from_secs(300) };
        for (earlier, least, most) in
            [(0, 1.0, 1.1), (3, 8.0, 8.8), (9, 270.0, 300.0), (u32::MAX, 270.0, 300.0)]
        {
            let seconds = backoff(delays, earlier).as_secs_f64();
            assert!((least..=most).contains(&seconds), "{seconds} s after {earlier} failures");
        }
    }
}
