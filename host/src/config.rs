//! How a communicator is set up.

use std::cell::RefCell;
use std::time::Duration;

use roundel_device::launch::MAX_CHANNELS;
use roundel_device::wire::{Format, SLOTS};
use roundel_transports::{Endpoint, Options, Seat, Settings, Terms};

use crate::signature::Signatures;
use crate::{AbortHandle, Communicator, Error, Protocol, Result, Transport, UniqueId};

/// Each slot is a whole number of 128-byte lines.
const BUFFER_UNIT: usize = SLOTS as usize * 128;
const BUFFER_SIZES: std::ops::RangeInclusive<usize> = BUFFER_UNIT..=256 << 20;

const BLOCK_COUNTS: std::ops::RangeInclusive<usize> = 2..=MAX_CHANNELS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Cpu,
    Cuda,
}

impl Backend {
    /// As many as one message can describe.
    fn most_ranks(self) -> usize {
        match self {
            Self::Cpu => 4096,
            Self::Cuda => 256,
        }
    }

    fn buffer_size(self, protocol: Protocol, ranks: usize) -> usize {
        match (self, protocol) {
            (Self::Cuda, _) => Format::of(protocol).gpu_buffer as usize,
            // Small, so that FIFOs stay in the cache; more ranks have more of them.
            (Self::Cpu, Protocol::Ll) => 32 << 10,
            (Self::Cpu, Protocol::Ll128) => 64 << 10,
            (Self::Cpu, _) => ((4 << 20) / ranks.next_power_of_two()).clamp(512 << 10, 2 << 20),
        }
    }
}

/// Settings for a new communicator. All but the timeout and the variables must be the same on every rank.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    transport: Option<Transport>,
    direct: bool,
    /// By protocol, where not the default.
    buffer_sizes: [Option<usize>; 3],
    max_blocks: usize,
    timeout: Duration,
    first_step: u64,
    abort: Option<AbortHandle>,
    /// Later ones win.
    variables: Vec<(String, String)>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transport: None,
            direct: true,
            buffer_sizes: [None; 3],
            max_blocks: MAX_CHANNELS,
            timeout: Duration::from_secs(30 * 60),
            first_step: 0,
            abort: None,
            variables: Vec::new(),
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces a network on every link, or P2P or SHM on those within a node. By default a node uses P2P wherever
    /// that works and otherwise SHM, and nodes use IB if they can and otherwise sockets.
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

    /// The most blocks, from 2 to 64, in a launch on a GPU. Fewer leave more of it to other kernels.
    pub fn max_blocks(self, max_blocks: usize) -> Self {
        Self { max_blocks, ..self }
    }

    /// How long start-up, or a call that makes no progress, waits for other ranks. The default is 30 minutes,
    /// so that a rank may save a checkpoint. A rank that has exited is noticed without it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lets this handle abort the communicators that are made with these settings, even while they start.
    pub fn abort_handle(self, handle: &AbortHandle) -> Self {
        Self {
            abort: Some(handle.clone()),
            ..self
        }
    }

    /// Gives one of the `ROUNDEL_` network variables a value, in place of the environment's.
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let asked = RefCell::new(Vec::new());
        let options = Options::read(|name| {
            asked.borrow_mut().push(name.to_owned());
            let own = self.variables.iter().rfind(|(given, _)| given == name);
            own.map(|(_, value)| value.clone())
                .or_else(|| Some(std::env::var_os(name)?.to_string_lossy().into()))
        });
        let options = options.map_err(Error::from_fault)?;
        match self
            .variables
            .iter()
            .find(|(name, _)| !asked.borrow().contains(name))
        {
            Some((name, _)) => Err(Error::invalid(format!(
                "there is no variable {name}; there are {}",
                asked.borrow().join(", ")
            ))),
            None => Ok(options),
        }
    }

    /// Starts step counters at `step`, so that tests reach the wrap of LL's flags.
    pub(crate) fn first_step(self, first_step: u64) -> Self {
        Self { first_step, ..self }
    }

    /// [`Communicator::init_all`] with these settings.
    pub fn init_all(&self, ranks: usize) -> Result<Vec<Communicator>> {
        let terms = self.terms(Backend::Cpu, ranks)?;
        let endpoints =
            Endpoint::all(&vec![Seat::host(); ranks], &terms).map_err(Error::from_fault)?;
        endpoints
            .into_iter()
            .map(|endpoint| Communicator::new(endpoint, self))
            .collect()
    }

    /// [`Communicator::init_rank`] with these settings.
    pub fn init_rank(&self, id: &UniqueId, rank: usize, ranks: usize) -> Result<Communicator> {
        let terms = self.terms_of(Backend::Cpu, rank, ranks)?;
        Communicator::new(
            Endpoint::join(id.0, rank, &Seat::host(), &terms).map_err(Error::from_fault)?,
            self,
        )
    }

    pub(crate) fn terms_of(&self, backend: Backend, rank: usize, ranks: usize) -> Result<Terms> {
        let terms = self.terms(backend, ranks)?;
        if rank >= ranks {
            return Err(Error::invalid(format!(
                "rank {rank} is out of range for {ranks} ranks"
            )));
        }
        Ok(terms)
    }

    pub(crate) fn terms(&self, backend: Backend, ranks: usize) -> Result<Terms> {
        let most = backend.most_ranks();
        if !(1..=most).contains(&ranks) {
            return Err(Error::invalid(format!(
                "a communicator has 1 to {most} ranks, not {ranks}"
            )));
        }
        if !BLOCK_COUNTS.contains(&self.max_blocks) {
            return Err(Error::invalid(format!(
                "max_blocks is {}, but must be from 2 to {MAX_CHANNELS}",
                self.max_blocks
            )));
        }
        let sizes = [0, 1, 2].map(|index| {
            self.buffer_sizes[index].unwrap_or(backend.buffer_size(Protocol::ALL[index], ranks))
        });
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
        // A slot over a network costs system calls at both ends, which outweigh the cache.
        let is_grown =
            backend == Backend::Cpu && self.buffer_sizes[Protocol::Simple as usize].is_none();
        let options = self.options()?;
        let settings = Settings {
            ranks,
            max_blocks: (backend == Backend::Cuda).then_some(self.max_blocks as u32),
            transport: self.transport,
            direct: self.direct,
            slot_lens,
            network_slot_len: slot_lens[Protocol::Simple as usize] << u32::from(is_grown),
            first_step: self.first_step,
            streams: options.streams,
            cross_nic: options.cross_nic,
        };
        Ok(Terms {
            settings,
            options,
            timeout: self.timeout,
            switch: self.abort.as_ref().map(|handle| handle.switch.clone()),
            narrator: &Signatures,
        })
    }
}
