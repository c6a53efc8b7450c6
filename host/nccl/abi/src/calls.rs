//! The collectives, sends and receives.

use std::ffi::{c_int, c_void};

use roundel::raw::{Buffer, Factor, Operation, Reduction};
use roundel::{Call, Collective};

use crate::comm::{Comm, Handle};
use crate::config::{CallConfig, check_call_config};
use crate::group::{self, submit_call};
use crate::operators::{self, Operator};
use crate::shared_rank::SharedRank;
use crate::stages::{self, Stages};
use crate::status::{Code, Result, below, entry, invalid, required};

type Pointer = *mut c_void;
const NONE: Pointer = std::ptr::null_mut();

#[derive(Clone, Copy)]
enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Send,
    Recv,
}

/// What any of them takes. An op or a root that a function lacks is 0.
struct Arguments {
    buffers: [Pointer; 2],
    count: usize,
    data_type: c_int,
    op: c_int,
    /// Or the peer.
    root: c_int,
    stream: Pointer,
    /// Null in NCCL's own functions.
    stages: *const Stages,
}

impl Arguments {
    /// # Safety
    ///
    /// As for [`Self::submit`].
    // Each function gets its own copy, in which the kind is a constant and a call is written straight to where it stays.
    // A call is long, and each move of it stalls the loads that follow.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn place(&self, kind: Kind, comm: Handle) -> Result {
        let (shared, (rank, ranks)) = SharedRank::find_ready(comm)?;
        let data_type = operators::data_type(self.data_type)?;
        let root = below(
            if matches!(kind, Kind::Send | Kind::Recv) {
                "peer"
            } else {
                "root"
            },
            self.root,
            ranks,
        )?;
        let at_root = usize::from(rank == root);
        let collective = |collective| Operation::Collective { collective, root };
        // With the blocks of `count` elements in the input and in the output.
        let (operation, blocks) = match kind {
            Kind::AllReduce => (collective(Collective::AllReduce), [1, 1]),
            Kind::Reduce => (collective(Collective::Reduce), [1, at_root]),
            Kind::Broadcast => (collective(Collective::Broadcast), [at_root, 1]),
            Kind::AllGather => (collective(Collective::AllGather), [1, ranks]),
            Kind::ReduceScatter => (collective(Collective::ReduceScatter), [ranks, 1]),
            Kind::AllToAll => (Operation::AllToAll { counts: None }, [ranks, ranks]),
            Kind::Gather => (
                Operation::Gather { root, counts: None },
                [1, at_root * ranks],
            ),
            Kind::Scatter => (
                Operation::Scatter { root, counts: None },
                [at_root * ranks, 1],
            ),
            Kind::Send => (Operation::Send { peer: root }, [1, 0]),
            Kind::Recv => (Operation::Recv { peer: root }, [0, 1]),
        };
        let buffer = |side: usize| -> Result<Buffer> {
            let len = self.count.checked_mul(blocks[side] * data_type.size());
            let len = len.ok_or_else(|| {
                invalid(format!(
                    "a count of {} is more than memory can hold",
                    self.count
                ))
            })?;
            Ok(Buffer {
                address: self.buffers[side].expose_provenance(),
                len,
            })
        };
        let (buffers, stream) = ([buffer(0)?, buffer(1)?], self.stream.addr());
        // NCCL drops an empty collective, so some ranks may leave it out.
        let is_dropped = self.count == 0 && !matches!(kind, Kind::Send | Kind::Recv);
        // SAFETY: the caller's promise. Only a function that reduces has an op but 0, and this one is for its type.
        unsafe {
            if let (Some(reduction), true) = (
                operators::built_in(self.op),
                self.stages.is_null() && !is_dropped,
            ) {
                let op = (reduction, Factor::NONE);
                return submit_call(
                    shared,
                    #[inline(always)]
                    || {
                        Ok(Call::untyped(
                            rank, operation, data_type, op, buffers, stream,
                        )?)
                    },
                );
            }
            let (op, custom) = match operators::reduction(comm, self.op, data_type)? {
                Operator::BuiltIn(reduction, factor) => ((reduction, factor), None),
                Operator::Loaded(custom) => ((Reduction::Sum, Factor::NONE), Some(custom)),
            };
            let mut call = Call::untyped(rank, operation, data_type, op, buffers, stream)?;
            if let Some(custom) = custom {
                call = call.reducing_by(custom);
            }
            if !self.stages.is_null() {
                call = stages::apply(self.stages, call)?;
            }
            match is_dropped {
                true => Ok(Code::Success),
                false => submit_call(shared, || Ok(call)),
            }
        }
    }

    /// # Safety
    ///
    /// The buffers, the stream, the stages and the config are as `nccl.h` asks.
    // The kind is a closure so that it stays a constant beyond `catch_unwind`, which is not inlined.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn submit(
        self,
        kind: impl Fn() -> Kind,
        name: &str,
        handle: Handle,
        config: *const CallConfig,
    ) -> Code {
        entry(
            name,
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                if !config.is_null() {
                    check_call_config(config).inspect_err(group::refuse)?;
                }
                self.place(kind(), handle).inspect_err(group::refuse)
            },
        )
    }
}

/// Exports a function, and its form with a config if NCCL has one.
macro_rules! export {
    ($name:ident $(, $configured:ident)?: $parameters:tt => $arguments:tt) => {
        export!(@one $name $parameters $arguments);
        $(export!(@one $configured $parameters $arguments config);)?
    };
    (
        @one $name:ident ($($parameter:ident: $type:ty),*)
        ($kind:ident, $buffers:expr, $count:expr, $data_type:expr, $op:expr, $root:expr) $($config:ident)?
    ) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type,)* comm: Handle, stream: Pointer $(, $config: *const CallConfig)?) -> Code {
            let arguments = Arguments { buffers: $buffers, count: $count, data_type: $data_type, op: $op, root: $root, stream, stages: std::ptr::null() };
            let config = [$($config,)? std::ptr::null()][0];
            // SAFETY: the C caller's promise.
            unsafe { arguments.submit(|| Kind::$kind, stringify!($name), comm, config) }
        }
    };
}

export!(ncclAllReduce, ncclAllReduceConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int, op: c_int)
    => (AllReduce, [input, output], count, data_type, op, 0));
export!(ncclReduce, ncclReduceConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int, op: c_int, root: c_int)
    => (Reduce, [input, output], count, data_type, op, root));
export!(ncclBroadcast, ncclBroadcastConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int, root: c_int)
    => (Broadcast, [input, output], count, data_type, 0, root));
export!(ncclBcast:
    (buffer: Pointer, count: usize, data_type: c_int, root: c_int)
    => (Broadcast, [buffer, buffer], count, data_type, 0, root));
export!(ncclAllGather, ncclAllGatherConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int)
    => (AllGather, [input, output], count, data_type, 0, 0));
export!(ncclReduceScatter, ncclReduceScatterConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int, op: c_int)
    => (ReduceScatter, [input, output], count, data_type, op, 0));
export!(ncclAlltoAll, ncclAlltoAllConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int)
    => (AllToAll, [input, output], count, data_type, 0, 0));
export!(ncclGather, ncclGatherConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int, root: c_int)
    => (Gather, [input, output], count, data_type, 0, root));
export!(ncclScatter, ncclScatterConfig:
    (input: Pointer, output: Pointer, count: usize, data_type: c_int, root: c_int)
    => (Scatter, [input, output], count, data_type, 0, root));
export!(ncclSend:
    (input: Pointer, count: usize, data_type: c_int, peer: c_int)
    => (Send, [input, NONE], count, data_type, 0, peer));
export!(ncclRecv:
    (output: Pointer, count: usize, data_type: c_int, peer: c_int)
    => (Recv, [NONE, output], count, data_type, 0, peer));

/// Exports a reduction that also takes stages.
macro_rules! export_staged {
    ($($name:ident: $kind:ident $($root:ident)?;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: Pointer, output: Pointer, count: usize, data_type: c_int, op: c_int, $($root: c_int,)?
            comm: Handle, stream: Pointer, stages: *const Stages,
        ) -> Code {
            let (buffers, root) = ([input, output], [$($root,)? 0][0]);
            let arguments = Arguments { buffers, count, data_type, op, root, stream, stages };
            // SAFETY: the C caller's promise.
            unsafe { arguments.submit(|| Kind::$kind, stringify!($name), comm, std::ptr::null()) }
        }
    )*};
}

export_staged! {
    roundelAllReduce: AllReduce;
    roundelReduceScatter: ReduceScatter;
    roundelReduce: Reduce root;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn roundelInvariantSum(
    pieces: *const Pointer,
    piece_count: usize,
    output: Pointer,
    count: usize,
    data_type: c_int,
    handle: Handle,
    stream: Pointer,
) -> Code {
    entry("roundelInvariantSum", || {
        let (comm, data_type) = (Comm::find(handle)?, operators::data_type(data_type)?);
        required("pieces", (!pieces.is_null()).then_some(()))?;
        let buffer = |start: Pointer| Buffer {
            address: start.expose_provenance(),
            len: count.saturating_mul(data_type.size()),
        };
        // SAFETY: the C caller's promise: there are so many pieces, and they and the stream are as for a collective.
        unsafe {
            let pieces =
                Vec::from_iter((0..piece_count).map(|index| buffer(pieces.add(index).read())));
            comm.with_rank(|rank| {
                rank.invariant_sum(&pieces, buffer(output), data_type, stream.addr())?;
                Ok(Code::Success)
            })
        }
    })
}
