//! The `ROUNDEL_` variables that a communicator reads.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use roundel_device::launch::{MAX_CHANNELS, MAX_THREADS};
use roundel_device::wire::{Protocol, SLOTS};
use roundel_settings::{Selection, Summation, Variable, Variables, value};

use super::id::JobId;
use super::{Filter, Transport};
use crate::fault::{ErrorKind, Fault};
use crate::topology::{Distance, P2pLevel};

/// Each slot is a whole number of 128-byte lines.
const BUFFER_UNIT: usize = SLOTS as usize * 128;
const BUFFER_SIZES: RangeInclusive<usize> = BUFFER_UNIT..=256 << 20;
/// That of a host's name. Every rank's travels in one message.
const LONGEST_LABEL: usize = 255;
/// Each takes a number after the ranks', for which tables of peers make room.
const MOST_REDUCERS: usize = 256;
/// 4.3 s, which rides out a congested fabric.
const ACK_TIMEOUT: u8 = 20;
/// Seven would mean for ever to Soft-RoCE.
const RETRIES: u8 = 6;
const MOST_STREAMS: u32 = 16;
/// Long enough for a rank to save a checkpoint while the others wait.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Long enough for a watchdog or a training step to ask, and short enough not to seem a hang.
const FAULT_GRACE: Duration = Duration::from_secs(10);

/// What a reducer and its ranks prove to each other. Its debug form leaves that out.
#[derive(Clone, Copy, Debug)]
pub struct ReducerSecret(JobId);

impl ReducerSecret {
    fn new(text: &str) -> Self {
        Self(JobId::derive(b"reducer", text.as_bytes(), None))
    }

    /// What stands for a job's id in requests to a reducer.
    pub(crate) fn id(options: &Options) -> JobId {
        options.reducer_secret.unwrap_or_else(|| Self::new("")).0
    }
}

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// What a rank's queue pairs are set up with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IbOptions {
    pub ack_timeout: u8,
    pub retries: u8,
    pub traffic_class: u8,
    /// That of clear-to-sends, if it is another.
    pub clearance_class: Option<u8>,
    pub service_level: u8,
    pub pkey_index: u16,
    pub adaptive_routing: Option<bool>,
    pub allows_dma_buf: bool,
}

impl IbOptions {
    fn parse(variables: &Reader<'_>) -> Result<Self, String> {
        let up_to = |name, most: u8| variables.parse(name, |text| value::number(text, 0..=most));
        Ok(Self {
            ack_timeout: (variables.parse("ROUNDEL_IB_TIMEOUT", ack_timeout)?)
                .unwrap_or(ACK_TIMEOUT),
            retries: up_to("ROUNDEL_IB_RETRY_CNT", 7)?.unwrap_or(RETRIES),
            traffic_class: up_to("ROUNDEL_IB_TC", u8::MAX)?.unwrap_or(0),
            clearance_class: up_to("ROUNDEL_IB_FIFO_TC", u8::MAX)?,
            service_level: up_to("ROUNDEL_IB_SL", 15)?.unwrap_or(0),
            pkey_index: (variables
                .parse("ROUNDEL_IB_PKEY", |text| value::number(text, 0..=u16::MAX))?)
            .unwrap_or(0),
            adaptive_routing: variables.switch("ROUNDEL_IB_ADAPTIVE_ROUTING")?,
            allows_dma_buf: variables.switch("ROUNDEL_DMABUF")?.unwrap_or(true),
        })
    }
}

/// One rank's choices. `docs/settings.md` describes each variable.
#[derive(Clone, Debug)]
pub struct Options {
    /// `ROUNDEL_TIMEOUT`
    pub timeout: Duration,
    /// `ROUNDEL_FAULT_GRACE`
    pub fault_grace: Duration,
    /// `ROUNDEL_SUMMATION`
    pub summation: Summation,
    /// `ROUNDEL_TUNING`
    pub tuning: Option<String>,
    /// `ROUNDEL_RECORD`
    pub record: Option<PathBuf>,
    /// `ROUNDEL_ALGO`
    pub algorithms: Selection,
    /// `ROUNDEL_PROTO`
    pub protocols: Selection,
    /// `ROUNDEL_MIN_NCHANNELS` and `ROUNDEL_MAX_NCHANNELS`
    pub channels: RangeInclusive<u64>,
    /// `ROUNDEL_NTHREADS`
    pub most_threads: u32,
    /// `ROUNDEL_BUFFSIZE`, `ROUNDEL_LL_BUFFSIZE` and `ROUNDEL_LL128_BUFFSIZE`, in the order of the protocols.
    pub buffer_sizes: [Option<usize>; 3],
    /// `ROUNDEL_P2P_DISABLE`
    pub p2p_is_disabled: bool,
    /// `ROUNDEL_P2P_LEVEL`
    pub p2p_level: Option<P2pLevel>,
    /// `ROUNDEL_SHM_DISABLE`
    pub shm_is_disabled: bool,
    /// `ROUNDEL_NODE`
    pub node: Option<String>,
    /// `ROUNDEL_TOPOLOGY`
    pub topology: Option<PathBuf>,
    /// `ROUNDEL_COMM_ID`
    pub fixed_address: Option<(String, u16)>,
    /// `ROUNDEL_NET`
    pub network: Option<Transport>,
    /// `ROUNDEL_SOCKET_IFNAME`
    pub interfaces: Option<Filter>,
    /// `ROUNDEL_SOCKET_FAMILY`
    pub family: Option<Family>,
    /// `ROUNDEL_SOCKET_STREAMS`
    pub streams: u32,
    /// `ROUNDEL_SOCKET_THREADS`
    pub socket_threads: u32,
    /// `ROUNDEL_IB_DISABLE`
    ib_is_disabled: bool,
    /// `ROUNDEL_IB_HCA`
    pub ib_devices: Option<Filter>,
    /// `ROUNDEL_IB_GID_INDEX`
    pub gid_index: Option<u8>,
    pub(crate) ib: IbOptions,
    /// `ROUNDEL_IB_QPS_PER_CONNECTION`
    pub queue_pairs: u8,
    /// `ROUNDEL_IB_FLUSH`
    pub flush: Option<bool>,
    /// `ROUNDEL_CROSS_NIC`
    pub cross_nic: Option<bool>,
    /// `ROUNDEL_GDR_LEVEL`: the furthest that a NIC may be from a GPU for GPUDirect RDMA, or `None` for never.
    pub gdr_level: Option<Distance>,
    /// `ROUNDEL_REDUCERS`: each as `host:port`, spelt one way.
    pub reducers: Vec<String>,
    /// `ROUNDEL_REDUCER_SECRET`
    pub reducer_secret: Option<ReducerSecret>,
    /// `ROUNDEL_NVLS`
    pub nvls: bool,
    /// One for each of NCCL's variables whose value has been changed or ignored.
    pub warnings: Vec<String>,
    /// The names by which the variables that have been parsed are set.
    names: Vec<&'static str>,
}

/// Reads variables, and keeps what their options should say of them.
struct Reader<'a> {
    variables: Variables<'a>,
    warnings: RefCell<Vec<String>>,
    names: RefCell<Vec<&'static str>>,
}

impl Reader<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.variables.text(name)
    }

    fn switch(&self, name: &'static str) -> Result<Option<bool>, String> {
        Ok(self.parse(name, value::switch_or_auto)?.flatten())
    }

    fn parse<T>(
        &self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        self.variables.parse_noting(name, parse, |name, warning| {
            self.names.borrow_mut().push(name);
            self.warnings.borrow_mut().extend(warning);
        })
    }
}

impl Options {
    /// Reads the variables through `find`.
    pub fn read(find: impl Fn(&str) -> Option<String>) -> Result<Self, Fault> {
        let reader = Reader {
            variables: Variables(&find),
            warnings: RefCell::default(),
            names: RefCell::default(),
        };
        Self::parse(&reader).map_err(|why| Fault::new(ErrorKind::InvalidArgument, why))
    }

    fn parse(variables: &Reader<'_>) -> Result<Self, String> {
        let switch = |name| variables.switch(name);
        let count = |name| variables.parse(name, |text| value::number(text, 1..=MOST_STREAMS));
        let socket_threads = count("ROUNDEL_SOCKET_THREADS")?.unwrap_or(1);
        let streams = socket_threads * count("ROUNDEL_SOCKETS_PER_THREAD")?.unwrap_or(2);
        let buffer_size =
            |name| variables.parse(name, |text| Self::check_buffer_size(value::size(text)?));
        Ok(Self {
            timeout: variables
                .parse("ROUNDEL_TIMEOUT", value::timeout)?
                .unwrap_or(TIMEOUT),
            fault_grace: variables
                .parse("ROUNDEL_FAULT_GRACE", value::timeout)?
                .unwrap_or(FAULT_GRACE),
            summation: variables
                .parse("ROUNDEL_SUMMATION", summation)?
                .unwrap_or_default(),
            tuning: variables.text("ROUNDEL_TUNING"),
            record: variables.text("ROUNDEL_RECORD").map(PathBuf::from),
            algorithms: variables
                .parse("ROUNDEL_ALGO", Selection::parse)?
                .unwrap_or_default(),
            protocols: variables
                .parse("ROUNDEL_PROTO", protocols)?
                .unwrap_or_default(),
            channels: variables
                .parse("ROUNDEL_MIN_NCHANNELS", channels)?
                .unwrap_or(1)
                ..=variables
                    .parse("ROUNDEL_MAX_NCHANNELS", channels)?
                    .unwrap_or(MAX_CHANNELS as u64),
            most_threads: variables
                .parse("ROUNDEL_NTHREADS", threads)?
                .unwrap_or(MAX_THREADS),
            buffer_sizes: [
                buffer_size("ROUNDEL_BUFFSIZE")?,
                buffer_size("ROUNDEL_LL_BUFFSIZE")?,
                buffer_size("ROUNDEL_LL128_BUFFSIZE")?,
            ],
            p2p_is_disabled: switch("ROUNDEL_P2P_DISABLE")?.unwrap_or(false),
            p2p_level: variables.parse("ROUNDEL_P2P_LEVEL", p2p_level)?,
            shm_is_disabled: switch("ROUNDEL_SHM_DISABLE")?.unwrap_or(false),
            node: variables.parse("ROUNDEL_NODE", label)?,
            topology: variables.parse("ROUNDEL_TOPOLOGY", readable)?,
            fixed_address: variables.parse("ROUNDEL_COMM_ID", fixed_address)?,
            network: variables.parse("ROUNDEL_NET", network)?,
            interfaces: variables.parse("ROUNDEL_SOCKET_IFNAME", Filter::parse)?,
            family: variables.parse("ROUNDEL_SOCKET_FAMILY", family)?,
            streams: count("ROUNDEL_SOCKET_STREAMS")?.unwrap_or(streams.min(MOST_STREAMS)),
            socket_threads,
            ib_is_disabled: switch("ROUNDEL_IB_DISABLE")?.unwrap_or(false),
            ib_devices: variables.parse("ROUNDEL_IB_HCA", Filter::parse_with_ports)?,
            gid_index: variables
                .parse("ROUNDEL_IB_GID_INDEX", |text| value::number(text, -1..=255))?
                .and_then(|index| u8::try_from(index).ok()),
            ib: IbOptions::parse(variables)?,
            queue_pairs: variables
                .parse("ROUNDEL_IB_QPS_PER_CONNECTION", |text| {
                    value::number(text, 1..=SLOTS as u8)
                })?
                .unwrap_or(1),
            flush: switch("ROUNDEL_IB_FLUSH")?,
            cross_nic: switch("ROUNDEL_CROSS_NIC")?,
            gdr_level: variables
                .parse("ROUNDEL_GDR_LEVEL", gdr_level)?
                .unwrap_or(Some(Distance::Switches)),
            reducers: variables
                .parse("ROUNDEL_REDUCERS", reducers)?
                .unwrap_or_default(),
            reducer_secret: variables
                .text("ROUNDEL_REDUCER_SECRET")
                .map(|text| ReducerSecret::new(&text)),
            nvls: switch("ROUNDEL_NVLS")?.unwrap_or(false),
            warnings: variables.warnings.take(),
            names: variables.names.take(),
        })
    }

    /// For a message: NCCL's name for a variable if that is the one which is set, and otherwise this.
    pub fn name(&self, own: &'static str) -> &'static str {
        let twin = Variable::find(own).and_then(|variable| variable.twin);
        twin.filter(|twin| self.names.contains(twin)).unwrap_or(own)
    }

    /// Whether a variable is set, by either name.
    pub(crate) fn is_set(&self, own: &'static str) -> bool {
        self.names.contains(&self.name(own))
    }

    /// The setting that rules out RDMA, if one does.
    pub fn why_no_ib(&self) -> Option<String> {
        match self.network {
            _ if self.ib_is_disabled => Some(format!("{} is set", self.name("ROUNDEL_IB_DISABLE"))),
            Some(Transport::Socket) => Some(format!("{} is Socket", self.name("ROUNDEL_NET"))),
            _ => None,
        }
    }

    /// The bytes, if a connection's slots can hold just so many; or what they must be.
    pub fn check_buffer_size(bytes: usize) -> Result<usize, String> {
        if BUFFER_SIZES.contains(&bytes) && bytes.is_multiple_of(BUFFER_UNIT) {
            return Ok(bytes);
        }
        Err(format!(
            "must be a multiple of {BUFFER_UNIT} from {} to {}",
            BUFFER_SIZES.start(),
            BUFFER_SIZES.end()
        ))
    }
}

fn summation(text: &str) -> Result<Summation, String> {
    let choices = Summation::ALL
        .iter()
        .map(|&summation| (summation.name(), summation));
    value::choice(text, &Vec::from_iter(choices))
}

fn protocols(text: &str) -> Result<Selection, String> {
    let known = Vec::from_iter(Protocol::ALL.iter().map(|protocol| protocol.name()));
    let selection = Selection::parse(text)?;
    match selection.stranger(&known) {
        Some(name) => Err(format!("`{name}` is not one of {}", known.join(", "))),
        None => Ok(selection),
    }
}

/// As in NCCL, a number beyond the most channels stands for the most.
fn channels(text: &str) -> Result<u64, String> {
    Ok(value::number(text, 0..=u64::from(u32::MAX))?.clamp(1, MAX_CHANNELS as u64))
}

fn threads(text: &str) -> Result<u32, String> {
    // NCCL's blocks can have 640.
    let threads = value::number(text, 64..=640_u32)?;
    let most = threads
        .is_multiple_of(32)
        .then_some(threads.min(MAX_THREADS));
    most.ok_or_else(|| "must be a multiple of 32".into())
}

/// The field has five bits, and 0 is for ever.
fn ack_timeout(text: &str) -> Result<u8, String> {
    value::number(text, 0..=255).map(|power| if power < 32 { power } else { 0 })
}

fn label(text: &str) -> Result<String, String> {
    if text.len() > LONGEST_LABEL {
        return Err(format!("must have at most {LONGEST_LABEL} bytes"));
    }
    Ok(text.to_owned())
}

/// It is opened now since, under NCCL's name, one that is missing is only a warning. Containers inherit that variable.
fn readable(text: &str) -> Result<PathBuf, String> {
    roundel_settings::text::read_at_most(text.as_ref(), 0).map(|_| text.into())
}

fn fixed_address(text: &str) -> Result<(String, u16), String> {
    match value::host_and_port(text) {
        Ok((host, Some(port))) => Ok((host, port)),
        _ => Err("must be host:port, with a port from 1 to 65535".into()),
    }
}

fn network(text: &str) -> Result<Transport, String> {
    value::choice(
        text,
        &[Transport::Ib, Transport::Socket].map(|each| (each.name(), each)),
    )
}

fn reducers(text: &str) -> Result<Vec<String>, String> {
    let read = |entry: &str| match value::host_and_port(entry) {
        Ok((host, Some(port))) if host.contains(':') => Ok(format!("[{host}]:{port}")),
        Ok((host, Some(port))) => Ok(format!("{host}:{port}")),
        _ => Err(format!(
            "`{}` must be host:port, with a port from 1 to 65535",
            entry.trim()
        )),
    };
    let text = text.to_lowercase();
    let entries = text.split(',').filter(|entry| !entry.trim().is_empty());
    let all = entries.map(read).collect::<Result<Vec<_>, _>>()?;
    if all.len() > MOST_REDUCERS {
        return Err(format!("must name at most {MOST_REDUCERS} reducers"));
    }
    Ok(all)
}

fn family(text: &str) -> Result<Family, String> {
    let (v4, v6) = (Family::V4, Family::V6);
    let names = [
        ("AF_INET", v4),
        ("IPv4", v4),
        ("4", v4),
        ("AF_INET6", v6),
        ("IPv6", v6),
        ("6", v6),
    ];
    value::choice(text, &names)
}

fn gdr_level(text: &str) -> Result<Option<Distance>, String> {
    let levels = Distance::ALL.map(|level| (level.name(), Some(level)));
    let levels = [&[("LOC", None)], &levels[..]].concat();
    match text.parse::<usize>() {
        Ok(number) => Ok(levels[number.min(levels.len() - 1)].1),
        Err(_) => value::choice(text, &levels),
    }
}

fn p2p_level(text: &str) -> Result<P2pLevel, String> {
    use P2pLevel::{Local, Nvlink, Pcie};
    if text.parse::<usize>().is_ok() {
        return Ok(gdr_level(text)?.map_or(Local, Pcie));
    }
    let levels = [Local, Nvlink].into_iter().chain(Distance::ALL.map(Pcie));
    let mut names = Vec::from_iter(levels.map(|level| (level.name(), level)));
    // NCCL also takes the names of its other paths, each of which admits no more GPUs than one of ours.
    let switches = Pcie(Distance::Switches);
    names.extend([
        ("NVB", Nvlink),
        ("C2C", Nvlink),
        ("P2C", switches),
        ("PXN", switches),
    ]);
    value::choice(text, &names)
}

#[cfg(test)]
mod tests;
