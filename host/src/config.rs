//! How a communicator is set up.

use std::time::Duration;

use roundel_device::wire::SLOTS;
use roundel_transports::{Endpoint, Settings};

use crate::{Communicator, Error, Protocol, Result, Transport, UniqueId};

const MOST_RANKS: usize = 4096;
/// Each slot is a whole number of 128-byte lines.
const BUFFER_UNIT: usize = SLOTS as usize * 128;
const BUFFER_SIZES: std::ops::RangeInclusive<usize> = BUFFER_UNIT..=256 << 20;

/// Settings for a new communicator. All but the timeout must be the same on every rank.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    transport: Option<Transport>,
    direct: bool,
    /// By protocol, where not the default.
    buffer_sizes: [Option<usize>; 3],
    timeout: Duration,
    first_step: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transport: None,
            direct: true,
            buffer_sizes: [None; 3],
            timeout: Duration::from_secs(30 * 60),
            first_step: 0,
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces the transport of every link. By default it is P2P within a process and SHM between processes.
    pub fn transport(self, transport: Transport) -> Self {
        Self {
            transport: Some(transport),
            ..self
        }
    }

    /// Whether direct primitives may skip the FIFO on P2P links, as they do by default.
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// The bytes in the eight slots of each of a protocol's connections: a multiple of 1024, up to 256 MiB.
    pub fn buffer_size(mut self, protocol: Protocol, bytes: usize) -> Self {
        self.buffer_sizes[protocol as usize] = Some(bytes);
        self
    }

    /// How long start-up, or a call that makes no progress, waits for other ranks. The default is 30 minutes,
    /// so that a rank may save a checkpoint. A rank that has exited is noticed without it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Starts step counters at `step`, so that tests reach the wrap of LL's flags.
    pub(crate) fn first_step(self, first_step: u64) -> Self {
        Self { first_step, ..self }
    }

    /// [`Communicator::init_all`] with these settings.
    pub fn init_all(&self, ranks: usize) -> Result<Vec<Communicator>> {
        let endpoints =
            Endpoint::all(self.settings(ranks)?, self.timeout).map_err(Error::from_fault)?;
        endpoints.into_iter().map(Communicator::new).collect()
    }

    /// [`Communicator::init_rank`] with these settings.
    pub fn init_rank(&self, id: &UniqueId, rank: usize, ranks: usize) -> Result<Communicator> {
        let settings = self.settings(ranks)?;
        if rank >= ranks {
            return Err(Error::invalid(format!(
                "rank {rank} is out of range for {ranks} ranks"
            )));
        }
        Communicator::new(
            Endpoint::join(id.0, rank, settings, self.timeout).map_err(Error::from_fault)?,
        )
    }

    pub(crate) fn settings(&self, ranks: usize) -> Result<Settings> {
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(Error::invalid(format!(
                "a communicator has 1 to {MOST_RANKS} ranks, not {ranks}"
            )));
        }
        // Smaller than a GPU's, so that FIFOs stay in the cache; more ranks have more of them.
        let simple = ((4 << 20) / ranks.next_power_of_two()).clamp(512 << 10, 2 << 20);
        let defaults = [simple, 32 << 10, 64 << 10];
        let sizes = [0, 1, 2].map(|index| self.buffer_sizes[index].unwrap_or(defaults[index]));
        for (protocol, size) in Protocol::ALL.iter().zip(sizes) {
            if !BUFFER_SIZES.contains(&size) || !size.is_multiple_of(BUFFER_UNIT) {
                return Err(Error::invalid(format!(
                    "buffer_size of {} is {size}, but must be a multiple of {BUFFER_UNIT} from {} to {}",
                    protocol.name(),
                    BUFFER_SIZES.start(),
                    BUFFER_SIZES.end()
                )));
            }
        }
        let slot_lens = sizes.map(|size| (size / SLOTS as usize) as u32);
        Ok(Settings {
            ranks,
            transport: self.transport,
            direct: self.direct,
            slot_lens,
            first_step: self.first_step,
        })
    }
}
