//! Many blocking requests at once.

use std::ops::Range;

const THREADS: usize = 8;

/// Calls `each` with every index, in no particular order.
pub fn in_parallel(indices: Range<usize>, each: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            let (share, each) = (indices.clone().skip(first).step_by(THREADS), &each);
            scope.spawn(move || share.for_each(each));
        }
    });
}
