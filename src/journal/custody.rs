//! Whether a page has been in our hands without a break. If not, its intents may have outlived their PVs.

use std::time::Duration;

use super::page::Header;
use crate::cluster::election::Epoch;
use crate::plan::safeguard::Safeguard;

/// A page that nobody has vouched for in this long may have missed a sidecar that keeps no journal.
pub const LONGEST_NEGLECT: Duration = Duration::from_mins(10);
pub const TENDING_PERIOD: Duration = Duration::from_mins(2);

/// The page is the object that it was written to.
pub fn is_original(header: &Header, lease_uid: Option<&str>) -> bool {
    lease_uid == Some(&header.uid) || !Safeguard::PageIdentity.is_on()
}

/// Nobody but our sidecars can have worked since the page was last written. `ours` is the reader's epoch.
pub fn is_unbroken(header: &Header, ours: Option<&Epoch>, now: i64) -> bool {
    let is_tended = now.abs_diff(header.tended) <= LONGEST_NEGLECT.as_secs();
    let no_holder_between = match (ours, &header.epoch) {
        (Some(ours), Some(theirs)) => matches!(ours.handovers_since(theirs), Some(0 | 1)),
        (None, None) => true,
        (Some(_), None) | (None, Some(_)) => false,
    };
    (is_tended || !Safeguard::Tending.is_on()) && (no_holder_between || !Safeguard::LeaseHandovers.is_on())
}

/// The epoch on the page, if it shows that another leader has come after us. `stamped`: we have written it before.
pub fn successor<'a>(header: &'a Header, ours: Option<&Epoch>, stamped: bool) -> Option<&'a Epoch> {
    let theirs = header.epoch.as_ref()?;
    theirs.handovers_since(ours?).map_or(stamped, |handovers| handovers > 0).then_some(theirs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(lease: &str, transitions: i32) -> Option<Epoch> {
        Some(Epoch { lease: lease.into(), transitions })
    }

    #[test]
    fn custody_passes_only_from_one_holder_to_the_next() {
        let header = Header { epoch: epoch("a", 4), tended: 1000, ..Header::default() };
        let readers = [epoch("a", 4), epoch("a", 5), epoch("a", 6), epoch("a", 3), epoch("b", 4), None];
        let unbroken = readers.map(|ours| is_unbroken(&header, ours.as_ref(), 1000));
        assert_eq!(unbroken, [true, true, false, false, false, false]);
    }

    #[test]
    fn ten_minutes_of_neglect_break_it_and_so_does_a_clock_that_far_behind() {
        let header = Header { tended: 1000, ..Header::default() };
        assert_eq!([1600, 1601, 399].map(|now| is_unbroken(&header, None, now)), [true, false, false]);
    }
}
