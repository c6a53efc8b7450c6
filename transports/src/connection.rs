//! What identifies a connection, and the table of those that lead to a rank.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use roundel_device::arch::cpu::Mapped;
use roundel_device::arch::cpu::fifo::Fifo;
use roundel_device::wire::{Format, Protocol};
use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::region::Region;

/// How two ranks reach each other's FIFOs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// One address space, where direct primitives skip the FIFO.
    P2p,
    /// Memory that two processes map.
    Shm,
}

impl Transport {
    /// Its name in NCCL.
    pub const fn name(self) -> &'static str {
        match self {
            Self::P2p => "P2P",
            Self::Shm => "SHM",
        }
    }
}

/// What all ranks of a communicator must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The number of ranks.
    pub ranks: usize,
    /// The transport of every link, if forced.
    pub transport: Option<Transport>,
    /// Whether direct primitives may skip the FIFO.
    pub direct: bool,
    /// The bytes of lines in a slot, by protocol.
    pub slot_lens: [u32; 3],
    /// Where step counters start.
    pub first_step: u64,
}

impl Settings {
    /// The bytes of lines in a slot of this protocol.
    pub fn slot_len(&self, protocol: Protocol) -> u32 {
        self.slot_lens[protocol as usize]
    }

    /// The first setting that differs, with both values.
    pub(crate) fn difference(&self, other: &Self) -> Option<(&'static str, String, String)> {
        let shown = |settings: &Self| {
            [
                ("the number of ranks", settings.ranks.to_string()),
                (
                    "the transport",
                    settings
                        .transport
                        .map_or("automatic", Transport::name)
                        .to_owned(),
                ),
                ("direct mode", settings.direct.to_string()),
                (
                    "the bytes in a slot (Simple, LL, LL128)",
                    format!("{:?}", settings.slot_lens),
                ),
                ("the first step", settings.first_step.to_string()),
            ]
        };
        let mut pairs = shown(self).into_iter().zip(shown(other));
        pairs
            .find(|(own, other)| own != other)
            .map(|((name, own), (_, other))| (name, own, other))
    }
}

/// Which of the connections between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    /// Sends and receives are ordered per pair, not with the collectives, so they have FIFOs of their own.
    pub point_to_point: bool,
    /// The channel.
    pub channel: u32,
    /// The protocol.
    #[serde(with = "protocol_number")]
    pub protocol: Protocol,
}

/// The device crate has no dependencies, so its types cannot derive serde's traits.
mod protocol_number {
    use roundel_device::wire::Protocol;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(protocol: &Protocol, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(*protocol as u32)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Protocol, D::Error> {
        let found = Protocol::ALL.get(u32::deserialize(deserializer)? as usize);
        found
            .copied()
            .ok_or_else(|| D::Error::custom("unknown protocol"))
    }
}

/// Keeps a connection's memory mapped.
#[derive(Clone, Debug)]
pub struct Connection {
    region: Arc<Region>,
    slot_len: u32,
    first_step: u64,
}

impl Connection {
    pub(crate) fn new(region: Region, protocol: Protocol, settings: &Settings) -> Self {
        Self {
            region: Arc::new(region),
            slot_len: settings.slot_len(protocol),
            first_step: settings.first_step,
        }
    }

    /// The FIFO, before its first step.
    ///
    /// # Safety
    ///
    /// It is used only while this value lives, to make the one end that this rank holds.
    pub unsafe fn fifo(&self) -> Fifo<Mapped> {
        // SAFETY: passed on from the caller.
        let memory = unsafe { self.region.view() };
        Fifo {
            memory,
            slot_len: self.slot_len,
            step: self.first_step,
        }
    }
}

/// The connections that lead to one rank. Whichever end asks first makes one.
#[derive(Debug, Default)]
pub(crate) struct Inbox(HashMap<(usize, Route), Incoming>);

#[derive(Debug)]
pub(crate) struct Incoming {
    pub connection: Connection,
    /// The shared memory's descriptor, until the sender has fetched it.
    pub file: Option<OwnedFd>,
}

impl Inbox {
    pub fn open(
        &mut self,
        sender: usize,
        route: Route,
        transport: Transport,
        settings: &Settings,
    ) -> Result<&mut Incoming, Fault> {
        let vacancy = match self.0.entry((sender, route)) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let len = Format::connection_len(settings.slot_len(route.protocol));
        let (region, file) = match transport {
            Transport::P2p => (Region::private(len)?, None),
            Transport::Shm => Region::shareable(len).map(|(region, file)| (region, Some(file)))?,
        };
        let connection = Connection::new(region, route.protocol, settings);
        // SAFETY: neither end has the memory yet.
        unsafe { connection.fifo() }.prepare(route.protocol);
        Ok(vacancy.insert(Incoming { connection, file }))
    }
}
