//! Every `ROUNDEL_` variable. The tables of `docs/settings.md` are made from this one.

pub(crate) const PREFIX: &str = "ROUNDEL_";

/// What reads a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each new communicator.
    Communicator,
    /// A process, once.
    Process,
    /// The C library and the PyTorch backend.
    FrontEnd,
    /// A rank that joins a launcher's job.
    Launcher,
    /// The build script.
    Build,
    /// This repository's tests.
    Tests,
    /// Build scripts set it, and cargo passes it on to the programs that it runs.
    Internal,
}

/// One environment variable.
#[derive(Clone, Copy, Debug)]
pub struct Variable {
    /// Its own name.
    pub name: &'static str,
    /// NCCL's name for it, which counts where its own is not set.
    pub twin: Option<&'static str>,
    /// What reads it.
    pub scope: Scope,
    /// For the manual, in Markdown.
    pub default: &'static str,
    /// The same.
    pub meaning: &'static str,
}

impl Variable {
    /// The variable that has this name or twin.
    pub fn find(name: &str) -> Option<&'static Self> {
        (VARIABLES.iter()).find(|known| known.names().any(|own| own == name))
    }

    /// Its own name, and then its twin.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.twin)
    }
}

/// All of them, in the manual's order.
pub const VARIABLES: &[Variable] = &[
    Variable {
        name: "ROUNDEL_TIMEOUT",
        twin: None,
        scope: Scope::Communicator,
        default: "30 minutes",
        meaning: "A time above 0: how long start-up, or a call that makes no progress, waits for other ranks",
    },
    Variable {
        name: "ROUNDEL_FAULT_GRACE",
        twin: None,
        scope: Scope::Communicator,
        default: "10 seconds",
        meaning: "A time above 0: how long a failed GPU call [holds its stream](cuda.md#faults) for the program to read the error; ten times as long once it has",
    },
    Variable {
        name: "ROUNDEL_SUMMATION",
        twin: None,
        scope: Scope::Communicator,
        default: "`fastest`",
        meaning: "`reproducible`, `invariant` or `wide`: the [summation](arithmetic.md#summations) of calls that choose none",
    },
    Variable {
        name: "ROUNDEL_TUNING",
        twin: None,
        scope: Scope::Communicator,
        default: "`~/.config/roundel/tuning.toml`, if it exists",
        meaning: "The [tuning file](algorithms.md#the-tuning-file), or `off`. Only rank 0's counts.",
    },
    Variable {
        name: "ROUNDEL_RECORD",
        twin: None,
        scope: Scope::Communicator,
        default: "",
        meaning: "A folder in which each rank [records its calls](cli.md#recording-a-run)",
    },
    Variable {
        name: "ROUNDEL_ALGO",
        twin: Some("NCCL_ALGO"),
        scope: Scope::Communicator,
        default: "All",
        meaning: "A [selection](#selections) of algorithms",
    },
    Variable {
        name: "ROUNDEL_PROTO",
        twin: Some("NCCL_PROTO"),
        scope: Scope::Communicator,
        default: "All that the links allow",
        meaning: "A [selection](#selections) of `Simple`, `LL` and `LL128`",
    },
    Variable {
        name: "ROUNDEL_MIN_NCHANNELS",
        twin: Some("NCCL_MIN_NCHANNELS"),
        scope: Scope::Communicator,
        default: "1",
        meaning: "The fewest channels chosen for a collective, as far as each gets 4 KiB. The maximum wins over it.",
    },
    Variable {
        name: "ROUNDEL_MAX_NCHANNELS",
        twin: Some("NCCL_MAX_NCHANNELS"),
        scope: Scope::Communicator,
        default: "64",
        meaning: "The most channels chosen for a call",
    },
    Variable {
        name: "ROUNDEL_NTHREADS",
        twin: Some("NCCL_NTHREADS"),
        scope: Scope::Communicator,
        default: "512",
        meaning: "The most threads in a GPU block: a multiple of 32 from 64 to 640. No block has more than 512, or 384 in a send or under LL and LL128. Each role still gets two warps.",
    },
    Variable {
        name: "ROUNDEL_BUFFSIZE",
        twin: Some("NCCL_BUFFSIZE"),
        scope: Scope::Communicator,
        default: "[By backend and ranks](api.md#starting-and-ending)",
        meaning: "A size: the 8 slots of one Simple connection, spare room aside. A multiple of 1 KiB, up to 256 MiB. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_LL_BUFFSIZE",
        twin: Some("NCCL_LL_BUFFSIZE"),
        scope: Scope::Communicator,
        default: "The same",
        meaning: "That of LL",
    },
    Variable {
        name: "ROUNDEL_LL128_BUFFSIZE",
        twin: Some("NCCL_LL128_BUFFSIZE"),
        scope: Scope::Communicator,
        default: "The same",
        meaning: "That of LL128",
    },
    Variable {
        name: "ROUNDEL_P2P_DISABLE",
        twin: Some("NCCL_P2P_DISABLE"),
        scope: Scope::Communicator,
        default: "Off",
        meaning: "On links a node's ranks by SHM. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_P2P_LEVEL",
        twin: Some("NCCL_P2P_LEVEL"),
        scope: Scope::Communicator,
        default: "`PXB`",
        meaning: "The [furthest apart](jobs.md#hardware) that two GPUs may be to use P2P: `LOC` (one GPU), `NVL` (NVLink), `PIX`, `PXB`, `PHB` or `SYS`; or 0 to 4, which leave out `NVL`. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_SHM_DISABLE",
        twin: Some("NCCL_SHM_DISABLE"),
        scope: Scope::Communicator,
        default: "Off",
        meaning: "On links by the network those ranks of a node that cannot use P2P. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_NODE",
        twin: None,
        scope: Scope::Communicator,
        default: "",
        meaning: "A label. Ranks of one machine with different labels are different nodes. Set it on every rank.",
    },
    Variable {
        name: "ROUNDEL_TOPOLOGY",
        twin: Some("NCCL_TOPO_FILE"),
        scope: Scope::Communicator,
        default: "NVIDIA's `virtualTopology.xml`, if it exists",
        meaning: "A [hardware file](jobs.md#the-hardware-file) to read in place of sysfs, or [NCCL's XML](jobs.md#nccls-xml) to correct it",
    },
    Variable {
        name: "ROUNDEL_COMM_ID",
        twin: Some("NCCL_COMM_ID"),
        scope: Scope::Communicator,
        default: "",
        meaning: "`host:port` on rank 0's machine. Each rank can then [make its own id](jobs.md#a-fixed-address).",
    },
    Variable {
        name: "ROUNDEL_NET",
        twin: Some("NCCL_NET"),
        scope: Scope::Communicator,
        default: "IB where it works",
        meaning: "`IB` makes it an error for nodes to need sockets, and `Socket` opens no RDMA device.",
    },
    Variable {
        name: "ROUNDEL_SOCKET_IFNAME",
        twin: Some("NCCL_SOCKET_IFNAME"),
        scope: Scope::Communicator,
        default: "[The best](network.md#interfaces-and-nics)",
        meaning: "A filter of interfaces. If it admits several, channels take them in turn.",
    },
    Variable {
        name: "ROUNDEL_SOCKET_FAMILY",
        twin: Some("NCCL_SOCKET_FAMILY"),
        scope: Scope::Communicator,
        default: "IPv4 first",
        meaning: "`AF_INET`, `IPv4` or `4`; `AF_INET6`, `IPv6` or `6`. Link-local IPv6 addresses are never used.",
    },
    Variable {
        name: "ROUNDEL_SOCKET_STREAMS",
        twin: None,
        scope: Scope::Communicator,
        default: "2, or the product of the next two if either is set",
        meaning: "From 1 to 16: the channels, each with its own TCP stream, of a message of 16 MiB or more. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_SOCKET_THREADS",
        twin: Some("NCCL_SOCKET_NTHREADS"),
        scope: Scope::Communicator,
        default: "1",
        meaning: "From 1 to 16: the threads that move a GPU rank's data over TCP",
    },
    Variable {
        name: "ROUNDEL_SOCKETS_PER_THREAD",
        twin: Some("NCCL_NSOCKS_PERTHREAD"),
        scope: Scope::Communicator,
        default: "2",
        meaning: "From 1 to 16: the streams for each of those threads, up to 16 in all",
    },
    Variable {
        name: "ROUNDEL_IB_DISABLE",
        twin: Some("NCCL_IB_DISABLE"),
        scope: Scope::Communicator,
        default: "Off",
        meaning: "On opens no RDMA device.",
    },
    Variable {
        name: "ROUNDEL_IB_HCA",
        twin: Some("NCCL_IB_HCA"),
        scope: Scope::Communicator,
        default: "Every active port",
        meaning: "A filter of RDMA devices, each with an optional port: `mlx5_0:1,mlx5_2`",
    },
    Variable {
        name: "ROUNDEL_IB_GID_INDEX",
        twin: Some("NCCL_IB_GID_INDEX"),
        scope: Scope::Communicator,
        default: "[The best](network.md#ports-and-gids)",
        meaning: "The GID that RoCE ports use, or -1 for the default. A port that has none at this index is passed over.",
    },
    Variable {
        name: "ROUNDEL_IB_TIMEOUT",
        twin: Some("NCCL_IB_TIMEOUT"),
        scope: Scope::Communicator,
        default: "20",
        meaning: "A packet is sent again after 4.096 µs times two to this power, so 20 is 4.3 s. 0, or 32 and more, is never.",
    },
    Variable {
        name: "ROUNDEL_IB_RETRY_CNT",
        twin: Some("NCCL_IB_RETRY_CNT"),
        scope: Scope::Communicator,
        default: "6",
        meaning: "From 0 to 7: how often it is sent again. To Soft-RoCE, 7 is for ever.",
    },
    Variable {
        name: "ROUNDEL_IB_TC",
        twin: Some("NCCL_IB_TC"),
        scope: Scope::Communicator,
        default: "0",
        meaning: "From 0 to 255: RoCE's traffic class, which is four times the DSCP plus the ECN bits",
    },
    Variable {
        name: "ROUNDEL_IB_FIFO_TC",
        twin: Some("NCCL_IB_FIFO_TC"),
        scope: Scope::Communicator,
        default: "The same",
        meaning: "That of clear-to-sends",
    },
    Variable {
        name: "ROUNDEL_IB_SL",
        twin: Some("NCCL_IB_SL"),
        scope: Scope::Communicator,
        default: "0",
        meaning: "From 0 to 15: the service level",
    },
    Variable {
        name: "ROUNDEL_IB_PKEY",
        twin: Some("NCCL_IB_PKEY"),
        scope: Scope::Communicator,
        default: "0",
        meaning: "The index of the partition key in a port's table",
    },
    Variable {
        name: "ROUNDEL_IB_QPS_PER_CONNECTION",
        twin: Some("NCCL_IB_QPS_PER_CONNECTION"),
        scope: Scope::Communicator,
        default: "1, and 2 for sends",
        meaning: "From 1 to 8: the queue pairs that a connection's slots take in turn, so that switches spread them over paths. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_IB_ADAPTIVE_ROUTING",
        twin: Some("NCCL_IB_ADAPTIVE_ROUTING"),
        scope: Scope::Communicator,
        default: "On for InfiniBand, off for RoCE",
        meaning: "Sends large slots in a form that switches may route adaptively.",
    },
    Variable {
        name: "ROUNDEL_IB_FLUSH",
        twin: None,
        scope: Scope::Communicator,
        default: "Where GPUDirect needs it",
        meaning: "Forces the loop-back read on or off.",
    },
    Variable {
        name: "ROUNDEL_CROSS_NIC",
        twin: Some("NCCL_CROSS_NIC"),
        scope: Scope::Communicator,
        default: "`auto`",
        meaning: "Whether a connection's ends may use NICs at different places in their ranks' lists: off never, on freely, `auto` only where that is nearer. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_GDR_LEVEL",
        twin: Some("NCCL_NET_GDR_LEVEL"),
        scope: Scope::Communicator,
        default: "`PXB`",
        meaning: "The furthest that a NIC may be from a GPU for slots to lie on that GPU: `LOC` (never), `PIX`, `PXB`, `PHB` or `SYS`, or their numbers from 0",
    },
    Variable {
        name: "ROUNDEL_DMABUF",
        twin: Some("NCCL_DMABUF_ENABLE"),
        scope: Scope::Communicator,
        default: "On",
        meaning: "Off leaves GPUDirect to the `nvidia-peermem` module.",
    },
    Variable {
        name: "ROUNDEL_REDUCERS",
        twin: None,
        scope: Scope::Communicator,
        default: "",
        meaning: "Up to 256 [reducers](network.md#reducers), as `host:port,host:port`. All ranks must give the same list.",
    },
    Variable {
        name: "ROUNDEL_REDUCER_SECRET",
        twin: None,
        scope: Scope::Communicator,
        default: "",
        meaning: "Any long random text, which reducers and their ranks [must share](network.md#security)",
    },
    Variable {
        name: "ROUNDEL_NVLS",
        twin: None,
        scope: Scope::Communicator,
        default: "Off",
        meaning: "On lets calls use the NVLink switch, which is untested on hardware. All ranks must agree.",
    },
    Variable {
        name: "ROUNDEL_PLUGINS",
        twin: None,
        scope: Scope::Process,
        default: "",
        meaning: "[Plugins](extending.md#plugins), separated by `:`. Their algorithms take every call that they can run.",
    },
    Variable {
        name: "ROUNDEL_DEBUG",
        twin: Some("NCCL_DEBUG"),
        scope: Scope::FrontEnd,
        default: "Warnings",
        meaning: "`VERSION` adds the version, and `WARN` each call that fails; `INFO` adds start-up and each new plan, and `TRACE` everything. `NONE` is silent.",
    },
    Variable {
        name: "ROUNDEL_DEBUG_FILE",
        twin: Some("NCCL_DEBUG_FILE"),
        scope: Scope::FrontEnd,
        default: "The standard output if a level is set, and otherwise the standard error",
        meaning: "A file to overwrite with the log. `%h` is the host's name, and `%p` the process id.",
    },
    Variable {
        name: "ROUNDEL_COMM_BLOCKING",
        twin: Some("NCCL_COMM_BLOCKING"),
        scope: Scope::FrontEnd,
        default: "The config's",
        meaning: "Off makes every communicator of `libnccl` non-blocking, and on makes it blocking.",
    },
    Variable {
        name: "ROUNDEL_ROOT",
        twin: None,
        scope: Scope::Launcher,
        default: "",
        meaning: "Rank 0's machine: `host`, `host:port` or `[IPv6]:port`",
    },
    Variable {
        name: "ROUNDEL_SECRET",
        twin: None,
        scope: Scope::Launcher,
        default: "",
        meaning: "The job's secret, under a launcher or [PyTorch](python.md#security): any long random text",
    },
    Variable {
        name: "ROUNDEL_JOB",
        twin: None,
        scope: Scope::Launcher,
        default: "",
        meaning: "Replaces the job's name. Set it where a container hides MPICH's proxy, and to a new value for each program if one launch runs several.",
    },
    Variable {
        name: "ROUNDEL_PTX_TARGETS",
        twin: None,
        scope: Scope::Build,
        default: "`sm_75,sm_80,sm_90`",
        meaning: "GPU architectures, from `sm_70` to `sm_121`, such as `sm_80,sm_90a`, with commas, semicolons or spaces between. `none` builds for the CPU only, with no warning.",
    },
    Variable {
        name: "ROUNDEL_REQUIRE_PTX",
        twin: None,
        scope: Scope::Build,
        default: "Off",
        meaning: "On makes a missing `core` an error, and in this repository's tests a missing `ptxas` too.",
    },
    Variable {
        name: "ROUNDEL_CACHE_DIR",
        twin: None,
        scope: Scope::Build,
        default: "`$XDG_CACHE_HOME/roundel`, or `~/.cache/roundel`",
        meaning: "The cache folder, as an absolute path",
    },
    Variable {
        name: "ROUNDEL_TEST_SAMPLE",
        twin: None,
        scope: Scope::Tests,
        default: "",
        meaning: "[The emulated and network tests](testing.md) run one of the suite's cases in so many.",
    },
    Variable {
        name: "ROUNDEL_TEST_THOROUGH",
        twin: None,
        scope: Scope::Tests,
        default: "",
        meaning: "If it is set, as in CI, [the longest sweeps](testing.md) run whole.",
    },
    Variable {
        name: "ROUNDEL_TEST_LAUNCHERS",
        twin: None,
        scope: Scope::Tests,
        default: "",
        meaning: "The folder where `scripts/check-launchers` has installed the launchers",
    },
    Variable {
        name: "ROUNDEL_PTX_TABLE",
        twin: None,
        scope: Scope::Internal,
        default: "",
        meaning: "The package's PTX, for the macro",
    },
    Variable {
        name: "ROUNDEL_PTXAS",
        twin: None,
        scope: Scope::Internal,
        default: "",
        meaning: "`ptxas`, for this repository's tests",
    },
    Variable {
        name: "ROUNDEL_BUILD_SCRIPT",
        twin: None,
        scope: Scope::Internal,
        default: "",
        meaning: "Those tests' build script",
    },
];

/// The names of one scope's variables, each followed by its twin.
pub fn names_in(scope: Scope) -> impl Iterator<Item = &'static str> {
    let own = VARIABLES.iter().filter(move |row| row.scope == scope);
    own.flat_map(Variable::names)
}
