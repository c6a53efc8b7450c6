use super::*;
use crate::control::Status;
use crate::job::history::CallFormatter;
use crate::job::history::{Lane, Record};

#[derive(Debug)]
struct Plain;

impl CallFormatter for Plain {
    fn describe(&self, call: &Record) -> String {
        format!("call {}", call.sequence)
    }

    fn disagreement(&self, _: [(usize, Record); 2]) -> Option<String> {
        None
    }

    fn needs_all(&self, _: &Record) -> bool {
        true
    }
}

fn wait_state(peers: &[usize], number: u64, polls: u64) -> WaitState {
    let call = Some(Record {
        lane: Lane::COLLECTIVES,
        sequence: 5,
        signature: [0; 4],
    });
    let waits = peers
        .iter()
        .map(|&peer| Wait {
            peer,
            need: Need::Data,
            call,
            place: None,
        })
        .collect();
    WaitState {
        waits,
        number,
        polls,
    }
}

fn waiting(wait_state: WaitState) -> Finding {
    Finding::Status(Status {
        wait_state: Some(wait_state),
        ..Status::default()
    })
}

fn wait_graph(own: WaitState, find: impl Fn(usize) -> Finding) -> WaitGraph {
    let mut wait_graph = WaitGraph::new(0, own);
    while wait_graph
        .extend(|waits| Ok(waits.iter().map(|wait| find(wait.peer)).collect()))
        .unwrap()
    {}
    wait_graph
}

#[test]
fn a_silent_rank_far_off_outweighs_an_idle_one_nearby() {
    let cause = wait_graph(wait_state(&[1, 99], 0, 1), |rank| match rank {
        9 => Finding::Silent,
        99 => Finding::Status(Status::default()),
        _ => waiting(wait_state(&[rank + 1], 0, 1)),
    })
    .cause(&Plain, Duration::from_secs(3));
    assert_eq!((cause.culprit, cause.is_adjacent), (Some(9), false));
    assert_eq!(
        cause.message,
        "rank 9 does not answer, so it is stopped or cut off: rank 0 waited 3s for rank 1 to send in call 5; \
         5 more in turn; rank 6 waits for rank 7 to send in call 5; rank 7 waits for rank 8 to send in call 5; \
         rank 8 waits for rank 9 to send in call 5"
    );
}

#[test]
fn a_cycle_counts_only_if_it_is_closed_and_still() {
    let cycle = |peers_of_2: &[usize], number, polls| {
        wait_graph(wait_state(&[2], 0, 9 * polls), |rank| match rank {
            1 => waiting(wait_state(&[2], 0, 9 * polls)),
            2 => waiting(wait_state(peers_of_2, number, polls)),
            _ => Finding::Status(Status::default()),
        })
    };
    let first = cycle(&[1], 0, 1);
    assert!(first.is_closed() && !cycle(&[1, 3], 0, 1).is_closed());
    assert!(!cycle(&[1], 1, 3).is_same_as(&first));
    assert!(cycle(&[1], 0, 2).is_same_as(&first) && !cycle(&[1], 0, 2).has_outlasted(&first));
    assert!(cycle(&[1], 0, 3).has_outlasted(&first));
    assert!(first.cycle(&Plain).ends_with(
        ": rank 1 waits for rank 2 to send in call 5; rank 2 waits for rank 1 to send in call 5"
    ));
}

#[test]
fn warnings_start_at_a_minute_and_double() {
    let mut warnings = Warnings::before(Duration::MAX);
    let due = (0..500).filter_map(|second| warnings.due(Duration::from_secs(second)));
    assert!(due.eq([60, 120, 240, 480].map(Duration::from_secs)));
}

#[test]
fn warnings_that_were_given_are_not_repeated() {
    let mut warnings = Warnings::before(Duration::MAX);
    warnings.skip(Duration::from_secs(130));
    let due = (130..500).filter_map(|second| warnings.due(Duration::from_secs(second)));
    assert!(due.eq([240, 480].map(Duration::from_secs)));
}
