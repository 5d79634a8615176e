//! What a failed CreateVolume says about the volume.

use tonic::Code;

use super::intent::Intent;
use crate::model::CallError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// The volume may exist. The same request is repeated until the driver settles it.
    Open,
    /// No room on the selected node, so the scheduler should pick another.
    Reschedule,
    /// Final, and the same request will fare no better soon.
    Infeasible,
    Final,
}

/// `was_open`: an earlier call for this intent went unanswered.
pub fn classify(error: &CallError, intent: &Intent, was_open: bool) -> Failure {
    match error.code {
        // A broken socket can surface as any code, and says nothing of what the driver did.
        _ if !error.from_driver => Failure::Open,
        // The driver may still be working on it.
        Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::Aborted => Failure::Open,
        // The first hints that the earlier call made a volume; with the others, the driver did not get to look.
        Code::AlreadyExists | Code::Unauthenticated | Code::PermissionDenied if was_open => Failure::Open,
        Code::ResourceExhausted if intent.topology && intent.node.is_some() => Failure::Reschedule,
        Code::InvalidArgument => Failure::Infeasible,
        _ => Failure::Final,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn codes_that_are(wanted: Failure, from_driver: bool, intent: &Intent, was_open: bool) -> Vec<i32> {
        let error = |code| CallError { code: Code::from_i32(code), message: String::new(), from_driver };
        (1..=16).filter(|code| classify(&error(*code), intent, was_open) == wanted).collect()
    }

    #[test]
    fn only_the_driver_can_end_an_outcome() {
        let intent = Intent::default();
        assert_eq!(codes_that_are(Failure::Open, false, &intent, false).len(), 16);
        assert_eq!(codes_that_are(Failure::Open, true, &intent, false), [1, 4, 10, 14]);
        assert_eq!(codes_that_are(Failure::Open, true, &intent, true), [1, 4, 6, 7, 10, 14, 16]);
        assert_eq!(codes_that_are(Failure::Infeasible, true, &intent, true), [3]);
    }

    #[test]
    fn rescheduling_needs_topology_and_a_node() {
        for (topology, node, codes) in
            [(true, Some("n"), vec![8]), (false, Some("n"), vec![]), (true, None, vec![])]
        {
            let intent = Intent { topology, node: node.map(Into::into), ..Intent::default() };
            assert_eq!(codes_that_are(Failure::Reschedule, true, &intent, false), codes);
        }
    }
}
