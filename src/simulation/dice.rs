//! Random choices, all of which follow from the seed.

use std::time::Duration;

pub fn chance(probability: f64) -> bool {
    fastrand::f64() < probability
}

/// Up to `longest` seconds, with short spans as likely as long ones are.
pub fn some_time(longest: f64) -> Duration {
    Duration::from_secs_f64((longest * 1000.0).powf(fastrand::f64()) / 1000.0)
}

pub fn seconds(range: std::ops::Range<u64>) -> Duration {
    Duration::from_secs(fastrand::u64(range))
}

pub fn pick<T: Copy>(weighted: &[(u32, T)]) -> T {
    let mut left = fastrand::u32(..weighted.iter().map(|(weight, _)| weight).sum::<u32>());
    weighted.iter().find(|(weight, _)| left.checked_sub(*weight).map(|rest| left = rest).is_none()).unwrap().1
}
