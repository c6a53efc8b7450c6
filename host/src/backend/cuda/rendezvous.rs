//! The host's part in a [rendezvous](roundel_device::launch::rendezvous): the peer infos of a lane, and what each call lends.

use roundel_device::geometry::PACK;
use roundel_device::launch::rendezvous::{Lent, Loan, PeerInfo};
use roundel_device::launch::{MAX_CHANNELS, Span};
use roundel_device::wire::mailbox;
use roundel_transports::{Connection, ConnectionKey, Endpoint, ErrorKind, Fault, Lane, Memory};
use rustc_hash::FxHashMap;

use super::Cuda;
use super::loans::{Occasion, Registered};
use super::memory::DeviceMemory;

/// What a plan asks of a rank's buffers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    /// Whether peers touch its input, and its output.
    pub lends: [bool; 2],
    /// Whether they can reach any buffer, at its own address.
    pub is_within_process: bool,
    pub multicasts: bool,
}

#[derive(Default)]
pub(super) struct Mailboxes {
    /// By peer: the address of the mailboxes in this rank's memory, and of those in that peer's.
    addresses: FxHashMap<usize, [u64; 2]>,
    /// Keeps them mapped.
    connections: Vec<Connection>,
}

impl Mailboxes {
    fn connect(
        &mut self,
        peer: usize,
        endpoint: &Endpoint,
        memory: &DeviceMemory,
    ) -> Result<[u64; 2], Fault> {
        if let Some(&known) = self.addresses.get(&peer) {
            return Ok(known);
        }
        let key = ConnectionKey::MAILBOXES;
        let mut keep = |connection| self.connections.push_mut(connection).start.address;
        let inbox = keep(endpoint.connect_from(peer, key)?);
        let outbox = match endpoint.connect_to(peer, key) {
            Ok(connection) => keep(connection),
            // A peer that only sends may have declined, done its part and left. If it has not, the kernel's wait finds that.
            Err(fault)
                if fault.kind == ErrorKind::PeerLost && endpoint.handle().fault().is_none() =>
            {
                let len = key.len(endpoint.members(), [endpoint.handle().rank(), peer]);
                memory.allocate(len, &[])?.address
            }
            Err(fault) => return Err(fault),
        };
        self.addresses.insert(peer, [inbox, outbox]);
        Ok([inbox, outbox])
    }

    /// Connects a lane's ranks, and gives the bytes of its peer infos. `switch` is the multicast address of the windows, or zero.
    pub(super) fn peer_infos(
        &mut self,
        lane: Lane,
        endpoint: &Endpoint,
        memory: &DeviceMemory,
        switch: u64,
    ) -> Result<Vec<u8>, Fault> {
        let rank = endpoint.handle().rank();
        let (ranks, box_of_lane) = match lane.pair() {
            None => (Vec::from_iter(0..endpoint.settings().ranks), 0),
            Some(pair) => (pair.to_vec(), 1 + usize::from(pair[0] < pair[1])),
        };
        let mut info = |peer: usize| {
            if peer == rank {
                return Ok(PeerInfo {
                    window: switch,
                    ..PeerInfo::default()
                });
            }
            let [inbox, outbox] = self.connect(peer, endpoint, memory)?;
            // Without a window nothing of that peer's is mapped, so it lends nothing.
            let window = memory.windows.of(peer).map_or(0, |window| window.address);
            Ok(PeerInfo {
                inbox,
                outbox,
                window,
                count: 0,
            })
        };
        let first = ranks
            .into_iter()
            .map(&mut info)
            .collect::<Result<Vec<_>, Fault>>()?;
        let words = (0..MAX_CHANNELS).flat_map(|channel| {
            let offset = ((box_of_lane * MAX_CHANNELS + channel) * mailbox::LEN) as u64;
            let on_channel = move |address| if address == 0 { 0 } else { address + offset };
            first.iter().flat_map(move |info| {
                [
                    on_channel(info.inbox),
                    on_channel(info.outbox),
                    info.window,
                    info.count,
                ]
            })
        });
        Ok(words.flat_map(u64::to_le_bytes).collect())
    }
}

impl Cuda {
    /// Lends some memory to the rank's peers until the result is dropped, if it can be shared.
    pub(crate) fn register_buffer(&self, address: u64, len: usize) -> Option<Registered> {
        self.loans.attend(Occasion::Registration);
        self.loans
            .register(&(address..address.checked_add(len as u64)?))
    }

    /// What a call lends.
    pub(super) fn loan(&mut self, terms: Terms, buffers: [Span; 2]) -> Result<Loan, Fault> {
        let ranges = buffers.map(|span| span.address..span.address + span.len);
        let used = || ranges.iter().filter(|range| !range.is_empty());
        let is_aligned = used().all(|range| range.start.is_multiple_of(PACK.into()));
        // A program that registers nothing never waits at a rendezvous, even where it has nothing to lend.
        let is_willing = terms.is_within_process
            || terms.lends != [false; 2]
            || used().all(|range| self.loans.knows(range));
        if !is_aligned || !is_willing {
            return Ok(Loan::DECLINED);
        }
        let mut lent = [Lent::UNUSED; 2];
        for index in (0..2).filter(|&index| terms.lends[index]) {
            let wants_window = terms.multicasts || !terms.is_within_process;
            let in_window = wants_window.then(|| {
                self.loans
                    .lend(&ranges[index], terms.multicasts, self.capture.is_some())
            });
            lent[index] = match in_window.flatten() {
                Some(lent) => lent,
                None if terms.is_within_process => {
                    self.direct
                        .expose(&self.device.context, &[buffers[index]])?;
                    Lent::at(buffers[index].address)
                }
                None => return Ok(Loan::DECLINED),
            };
        }
        Ok(Loan {
            input: lent[0],
            output: lent[1],
        })
    }
}
