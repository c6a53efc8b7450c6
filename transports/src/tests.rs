//! Jobs within one process, for this crate's tests.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::*;

pub(crate) const SLOT_LEN: u32 = 16 << 10;
/// Counters cross 2^32 in the first lap of the slots.
pub(crate) const FIRST_STEP: u64 = (1 << 32) - 3;
/// For what should not time out.
pub(crate) const LONG: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Plain;

impl CallFormatter for Plain {
    fn describe(&self, call: &Record) -> String {
        format!("call {}", call.signature[0])
    }

    fn disagreement(&self, calls: [(usize, Record); 2]) -> Option<String> {
        let told = calls.map(|(rank, call)| format!("rank {rank} made {}", self.describe(&call)));
        Some(told.join(", but "))
    }

    fn needs_all(&self, _: &Record) -> bool {
        true
    }
}

/// On loopback, and without verbs unless a variable says otherwise.
pub(crate) fn options(variables: &[(&str, &str)]) -> Options {
    let defaults = [("ROUNDEL_SOCKET_IFNAME", "lo"), ("ROUNDEL_IB_DISABLE", "1")];
    let find = |wanted: &str| {
        let found = (variables.iter().chain(&defaults)).find(|(name, _)| *name == wanted);
        found.map(|(_, value)| value.to_string())
    };
    Options::read(find).unwrap()
}

/// Joins a rank for each letter, which names its node.
pub(crate) fn join(
    nodes: &str,
    adjust: impl Fn(usize, &mut InitParams) + Sync,
) -> Vec<Result<Endpoint, Fault>> {
    let id = JobId::local().unwrap();
    let join = |rank, node: char| {
        let mut params = InitParams {
            settings: Settings {
                ranks: nodes.len(),
                max_blocks: None,
                transport: None,
                allows_p2p: true,
                allows_shm: true,
                p2p_level: Default::default(),
                direct: false,
                has_foreign_buffers: false,
                slot_lens: [SLOT_LEN; 3],
                network_slot_lens: [SLOT_LEN; 3],
                first_step: FIRST_STEP,
                streams: 1,
                queue_pairs: 1,
                cross_nic: None,
                reducers: ServerList::default(),
                nvls: false,
            },
            options: options(&[]).into(),
            abort: None,
            parent: None,
            call_formatter: &Plain,
            tuning_table: Vec::new(),
        };
        adjust(rank, &mut params);
        let options = Arc::make_mut(&mut params.options);
        (options.node, options.timeout) = (Some(node.into()), LONG);
        params.settings.reducers = ServerList::of(&params.options.reducers);
        Endpoint::join(id, rank, &LocalDevice::host(), &params)
    };
    thread::scope(|scope| {
        let start = |(rank, node)| scope.spawn(move || join(rank, node));
        let ranks = Vec::from_iter(nodes.chars().enumerate().map(start));
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}
