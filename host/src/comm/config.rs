//! How a communicator is set up.

use std::sync::{Arc, Once};
use std::time::Duration;

use roundel_device::launch::MAX_CHANNELS;
use roundel_device::wire::SLOTS;
use roundel_settings::{NcclFiles, Scope, Unknown, Variables, names_in, unheeded};
use roundel_transports::{InitParams, Options, ServerList, Settings, warn, warn_once};

use crate::plan::signature::SignatureFormatter;
use crate::plan::{BackendKind, MOST_RANKS};
use crate::{AbortHandle, Algorithm, Error, Protocol, Result, Summation, Transport};

/// A century. Any longer one is cut to this, so that adding it to an instant cannot overflow.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

const BLOCK_COUNTS: std::ops::RangeInclusive<usize> = 2..=MAX_CHANNELS;

/// Settings for a new communicator. Those that are not given come from `ROUNDEL_` variables, or else are the defaults.
///
/// All but the timeout and the variables must be the same on every rank.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    transport: Option<Transport>,
    direct: bool,
    only_shared_buffers: bool,
    /// By protocol, where not the default.
    buffer_sizes: [Option<usize>; 3],
    max_blocks: usize,
    timeout: Option<Duration>,
    summation: Option<Summation>,
    pub(crate) preferred: Vec<Algorithm>,
    /// As `ROUNDEL_REDUCERS` lists them.
    reducers: Option<String>,
    nvls: Option<bool>,
    first_step: u64,
    pub(super) is_foreign: bool,
    abort: Option<AbortHandle>,
    /// Later ones win.
    variables: Vec<(String, String)>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transport: None,
            direct: true,
            only_shared_buffers: false,
            buffer_sizes: [None; 3],
            max_blocks: MAX_CHANNELS,
            timeout: None,
            summation: None,
            preferred: Vec::new(),
            reducers: None,
            nvls: None,
            first_step: 0,
            is_foreign: false,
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

    /// Forces a network on every link, or P2P or SHM on those within a node. By default a node uses P2P within
    /// `ROUNDEL_P2P_LEVEL` and otherwise SHM, and nodes use IB if they can and otherwise sockets.
    pub fn transport(self, transport: Transport) -> Self {
        Self {
            transport: Some(transport),
            ..self
        }
    }

    /// Whether direct primitives may skip the FIFO on P2P links and with shared buffers, as they do by default.
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// The bytes in the eight slots of each of a protocol's connections: a multiple of 1024, up to 256 MiB.
    /// It overrides `ROUNDEL_BUFFSIZE`, `ROUNDEL_LL_BUFFSIZE` or `ROUNDEL_LL128_BUFFSIZE`.
    pub fn buffer_size(mut self, protocol: Protocol, bytes: usize) -> Self {
        self.buffer_sizes[protocol as usize] = Some(bytes);
        self
    }

    /// The most blocks, from 2 to 64, in a launch on a GPU. Fewer leave more of it to other kernels.
    pub fn max_blocks(self, max_blocks: usize) -> Self {
        Self { max_blocks, ..self }
    }

    /// How long start-up, or a call that makes no progress, waits for other ranks. The default is 30 minutes,
    /// so that a rank may save a checkpoint. A rank that has exited is noticed without it. It overrides
    /// `ROUNDEL_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// The summation of calls that choose none. It overrides `ROUNDEL_SUMMATION`.
    pub fn summation(self, summation: Summation) -> Self {
        Self {
            summation: Some(summation),
            ..self
        }
    }

    /// Registers an algorithm at start-up, in split and shrunk communicators too, and has it chosen over the others
    /// for every call that it can run.
    pub fn prefer(mut self, algorithm: Algorithm) -> Self {
        self.preferred.push(algorithm);
        self
    }

    /// The [reducers](crate::Reducer) that calls across nodes may use, each as `host:port`, in the same order on
    /// every rank. It overrides `ROUNDEL_REDUCERS`, even if it is empty.
    pub fn reducers(self, addresses: impl IntoIterator<Item = impl ToString>) -> Self {
        let addresses = Vec::from_iter(addresses.into_iter().map(|address| address.to_string()));
        Self {
            reducers: Some(addresses.join(",")),
            ..self
        }
    }

    /// Whether calls may use the NVLink switch, which is untested on hardware and off by default. It overrides
    /// `ROUNDEL_NVLS`.
    pub fn nvls(self, nvls: bool) -> Self {
        Self {
            nvls: Some(nvls),
            ..self
        }
    }

    /// Lets this handle abort the communicators that are made with these settings, even while they start.
    pub fn abort_handle(self, handle: &AbortHandle) -> Self {
        Self {
            abort: Some(handle.clone()),
            ..self
        }
    }

    /// Gives one of a communicator's variables a value, in place of the environment's.
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Reads the variables, each once, and lets the methods override them.
    pub(crate) fn options(&self) -> Result<Options> {
        static WARNED: Once = Once::new();
        // Not an error, since the name may be another program's or a later version's.
        WARNED.call_once_force(|_| {
            for unknown in Unknown::in_environment() {
                warn(&unknown.to_string());
            }
            (NcclFiles::real().warnings.iter())
                .chain(&unheeded())
                .for_each(|warning| warn(warning));
        });
        (self.variables.iter()).try_for_each(|(name, _)| check_name(name))?;
        let options = Options::read(|name| {
            if name == "ROUNDEL_REDUCERS" && self.reducers.is_some() {
                return self.reducers.clone();
            }
            let own = self.variables.iter().rfind(|(given, _)| given == name);
            own.map(|(_, value)| value.clone())
                .or_else(|| Variables::REAL.0(name))
        });
        let mut options = options.map_err(Error::from_fault)?;
        options.timeout = self.timeout.unwrap_or(options.timeout).min(LONGEST_TIMEOUT);
        options.summation = self.summation.unwrap_or(options.summation);
        options.nvls = self.nvls.unwrap_or(options.nvls);
        options
            .warnings
            .iter()
            .for_each(|warning| warn_once(warning));
        Ok(options)
    }

    /// For a shrunk communicator. A handle that has been used would abort it at once, on every survivor.
    pub(crate) fn for_survivors(&self) -> Self {
        Self {
            abort: self.abort.clone().filter(|handle| !handle.flag.is_set()),
            ..self.clone()
        }
    }

    /// Has the GPUs of one process reach only each other's shared or registered buffers, as those of several do.
    #[doc(hidden)]
    pub fn only_shared_buffers(self, only_shared_buffers: bool) -> Self {
        Self {
            only_shared_buffers,
            ..self
        }
    }

    /// Starts step counters at `step`, so that the conformance suite reaches the wrap of LL's flags.
    pub(crate) fn first_step(self, first_step: u64) -> Self {
        Self { first_step, ..self }
    }

    /// For ranks whose calls are [untyped](crate::Call::untyped). On a GPU those may be captured, and peers reach
    /// only the buffers that are registered, since the others may be of any kind.
    ///
    /// # Safety
    ///
    /// Its communicators get no other calls.
    #[doc(hidden)]
    pub unsafe fn foreign(self) -> Self {
        Self {
            is_foreign: true,
            ..self
        }
    }

    /// Rank 0's also hold its tuning file.
    pub(crate) fn params_for_rank(
        &self,
        backend: BackendKind,
        rank: usize,
        ranks: usize,
    ) -> Result<InitParams> {
        let mut params = self.params(backend, ranks)?;
        if rank >= ranks {
            return Err(Error::invalid(format!(
                "rank {rank} is out of range for {ranks} ranks"
            )));
        }
        if rank == 0 {
            params.tuning_table =
                crate::plan::tuning::tuning_table(params.options.tuning.as_deref());
        }
        Ok(params)
    }

    pub(crate) fn params(&self, backend: BackendKind, ranks: usize) -> Result<InitParams> {
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(Error::invalid(format!(
                "a communicator has 1 to {MOST_RANKS} ranks, not {ranks}"
            )));
        }
        if !BLOCK_COUNTS.contains(&self.max_blocks) {
            return Err(Error::invalid(format!(
                "max_blocks is {}, but must be from 2 to {MAX_CHANNELS}",
                self.max_blocks
            )));
        }
        let (options, mut slot_lens, mut network_slot_lens) = (self.options()?, [0; 3], [0; 3]);
        for (index, &protocol) in Protocol::ALL.iter().enumerate() {
            let wished = self.buffer_sizes[index].or(options.buffer_sizes[index]);
            let [size, with_network] = [false, true].map(|has_network| {
                wished.unwrap_or(backend.buffer_size(protocol, ranks, has_network))
            });
            Options::check_buffer_size(size).map_err(|why| {
                Error::invalid(format!(
                    "buffer_size of {} is {size}, but {why}",
                    protocol.name()
                ))
            })?;
            slot_lens[index] = (size / SLOTS as usize) as u32;
            network_slot_lens[index] = (with_network / SLOTS as usize) as u32;
        }
        let settings = Settings {
            ranks,
            max_blocks: (backend == BackendKind::Cuda).then_some(self.max_blocks as u32),
            transport: self.transport,
            allows_p2p: self.transport.is_some() || !options.p2p_is_disabled,
            allows_shm: self.transport.is_some() || !options.shm_is_disabled,
            p2p_level: options.p2p_level.unwrap_or_default(),
            direct: self.direct,
            has_foreign_buffers: self.direct
                && (self.is_foreign || self.only_shared_buffers)
                && backend == BackendKind::Cuda,
            slot_lens,
            network_slot_lens,
            first_step: self.first_step,
            streams: options.streams,
            queue_pairs: options.queue_pairs,
            cross_nic: options.cross_nic,
            reducers: ServerList::of(&options.reducers),
            nvls: options.nvls,
        };
        Ok(InitParams {
            settings,
            options: Arc::new(options),
            abort: self.abort.as_ref().map(|handle| handle.flag.clone()),
            parent: None,
            call_formatter: &SignatureFormatter,
            tuning_table: Vec::new(),
        })
    }
}

fn check_name(name: &str) -> Result<()> {
    if names_in(Scope::Communicator).any(|known| known == name) {
        return Ok(());
    }
    Err(Error::invalid(match Unknown::new(name) {
        Some(Unknown { nearest, .. }) => {
            format!("there is no variable {name}; the nearest is {nearest}")
        }
        None => format!("{name} is read only from the environment"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reducers_and_nvls_come_from_a_method_or_else_a_variable() {
        let read = |config: Config| {
            let settings = config.params(BackendKind::Cpu, 2).unwrap().settings;
            (settings.reducers.count, settings.nvls)
        };
        let typed = Config::new()
            .variable("ROUNDEL_REDUCERS", "127.0.0.1:1,127.0.0.1:2")
            .variable("ROUNDEL_NVLS", "on");
        assert_eq!(read(typed.clone()), (2, true));
        assert_eq!(read(typed.clone().reducers(["[::1]:3"])), (1, true));
        assert_eq!(read(typed.reducers([""; 0]).nvls(false)), (0, false));
    }

    #[test]
    fn a_method_wins_over_its_variable() {
        let typed = Config::new()
            .variable("ROUNDEL_TIMEOUT", "10 min")
            .variable("ROUNDEL_BUFFSIZE", " 4 mb ")
            .variable("ROUNDEL_LL_BUFFSIZE", "8K")
            .variable("ROUNDEL_LL128_BUFFSIZE", "16384");
        let given = (typed.clone().timeout(Duration::from_secs(5))).buffer_size(Protocol::Ll, 1024);
        for backend in [BackendKind::Cpu, BackendKind::Cuda] {
            let read = |config: &Config| {
                let InitParams {
                    options, settings, ..
                } = config.params(backend, 2).unwrap();
                let sizes = [Protocol::Simple, Protocol::Ll, Protocol::Ll128]
                    .map(|protocol| u64::from(settings.fifo(protocol).slot_len) * SLOTS);
                (options.timeout.as_secs(), sizes)
            };
            assert_eq!(read(&typed), (600, [4 << 20, 8192, 16384]));
            assert_eq!(read(&given), (5, [4 << 20, 1024, 16384]));
        }
    }
}
