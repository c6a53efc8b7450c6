//! Turns calls into jobs: validates, plans and connects them. No data moves.

use std::hash::BuildHasher;

use roundel_device::arch::cpu::Work;
use roundel_device::arch::cpu::reduce::Reducer;
use roundel_device::geometry::{Blocks, Geometry};
use roundel_transports::{Lane, Record};
use rustc_hash::FxBuildHasher;

use super::Engine;
use super::job::Job;
use super::queue::End;
use crate::call::Operation;
use crate::element::Reduction;
use crate::plan::{self, Plan, Problem, Reach};
use crate::request::{self, Request};
use crate::signature::Signature;
use crate::{Call, Collective, DataType, Error, Protocol, Result, Transport};

/// From this many bytes an output cannot stay in the cache, and writing past it saves reading each line first.
const STREAMING_LEN: usize = 8 << 20;
const MEMO_LEN: usize = 64;

/// All that decides a job, apart from its buffers and factor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    block_len: usize,
    lane: Lane,
    root: usize,
    collective: Collective,
    data_type: DataType,
    reduction: Reduction,
    algorithm: Option<usize>,
    protocol: Option<Protocol>,
    channels: Option<usize>,
}

/// Recent jobs. Programs repeat a few shapes, and planning one takes as long as a small call.
pub(super) struct Memo(Box<[Option<(Key, Job)>; MEMO_LEN]>);

impl Default for Memo {
    fn default() -> Self {
        Self(Box::new([None; MEMO_LEN]))
    }
}

impl Engine {
    /// Forgets the jobs of an earlier group, and refuses to go on after a fault.
    #[inline]
    pub fn begin(&mut self) -> Result<()> {
        self.queue.clear();
        self.endpoint
            .handle()
            .fault()
            .map_or(Ok(()), |fault| Err(Error::from_fault(fault.clone())))
    }

    /// Queues a call's jobs.
    #[inline]
    pub fn prepare(&mut self, call: &Call<'_>) -> Result<()> {
        request::split(call, self.caller, |request| {
            let key = self.key(call, &request)?;
            let place = FxBuildHasher.hash_one(key) as usize % MEMO_LEN;
            let mut job = match &self.memo.0[place] {
                Some((known, job)) if *known == key => *job,
                _ => {
                    let job = self.new_job(&key, &request)?;
                    self.memo.0[place] = Some((key, job));
                    job
                }
            };
            let work = &mut job.work;
            (work.input, work.output) = (request.input, request.output);
            work.streams = request.output.size() >= STREAMING_LEN && !call.buffers.in_place;
            if call.reduction == Reduction::PreMulSum {
                work.arithmetic.scale = call.factor;
            }
            let end = match call.operation {
                Operation::Send { .. } => Some(End::Send),
                Operation::Recv { .. } => Some(End::Recv),
                _ => None,
            };
            self.queue.push(job, end);
            Ok(())
        })
    }

    /// The plan of a call's longest request that leaves this rank.
    pub fn plan(&mut self, call: &Call<'_>) -> Result<Option<Plan>> {
        let mut longest = None::<Plan>;
        request::split(call, self.caller, |request| {
            let plan = self.choose(&self.key(call, &request)?)?;
            longest = longest
                .into_iter()
                .chain(plan)
                .max_by_key(|plan| plan.geometry.block_len);
            Ok(())
        })?;
        Ok(longest)
    }

    #[inline]
    fn key(&self, call: &Call<'_>, request: &Request) -> Result<Key> {
        let Request {
            block_len,
            lane,
            root,
            collective,
            ..
        } = *request;
        Ok(Key {
            block_len,
            lane,
            root,
            collective,
            data_type: call.buffers.data_type,
            reduction: call.reduction,
            algorithm: call
                .force
                .algorithm
                .map(|name| self.registry.find(collective, name))
                .transpose()?,
            protocol: call.force.protocol,
            channels: call.force.channels,
        })
    }

    /// Nothing, if no message is needed.
    fn choose(&mut self, key: &Key) -> Result<Option<Plan>> {
        let Key {
            collective,
            root,
            block_len,
            algorithm,
            protocol,
            channels,
            ..
        } = *key;
        plan::check_channels(channels)?;
        let is_local = match key.lane {
            Lane::Collectives => self.caller.ranks == 1 || block_len == 0,
            Lane::Pair { sender, receiver } => sender == receiver,
        };
        if is_local {
            return Ok(None);
        }
        let problem = Problem {
            collective,
            root,
            block_len: block_len as u64,
            reach: self.reach(key),
            algorithm,
            protocol,
            channels,
        };
        plan::choose(&mut self.registry, self.endpoint.settings(), &problem).map(Some)
    }

    fn reach(&self, key: &Key) -> Reach {
        let settings = self.endpoint.settings();
        // A rank that read a peer's input would lack that peer's factor.
        let is_scaled = key
            .reduction
            .arithmetic(key.data_type, self.caller.ranks)
            .scaled;
        if is_scaled || !settings.direct || settings.transport == Some(Transport::Shm) {
            return Reach::NoLink;
        }
        match key.lane {
            Lane::Collectives => match self.endpoint.process_count() {
                1 => Reach::AllLinks,
                count if count < self.caller.ranks => Reach::SomeLinks,
                _ => Reach::NoLink,
            },
            Lane::Pair { sender, receiver } => {
                let is_near = |rank| self.endpoint.transport(rank as usize) == Transport::P2p;
                if is_near(sender) && is_near(receiver) {
                    Reach::AllLinks
                } else {
                    Reach::NoLink
                }
            }
        }
    }

    #[cold]
    fn new_job(&mut self, key: &Key, request: &Request) -> Result<Job> {
        const UNUSED: Geometry = Geometry {
            block_len: 0,
            channel_len: 0,
            chunk_len: 0,
            slice_len: 0,
            chunks: 0,
            blocks: Blocks::One,
        };
        let plan = self.choose(key)?;
        tracing::debug!(rank = self.caller.rank, lane = ?key.lane, ?plan, "planned");
        let topology = self.registry.topology(key.collective);
        let kernel = plan
            .map(|plan| self.kernels.bind(&plan, request, topology, &self.endpoint))
            .transpose();
        let kernel =
            kernel.map_err(|fault| Error::from_fault(self.endpoint.handle().fail(fault)))?;
        let signature = Signature::new(request, key.data_type, key.reduction, plan.as_ref());
        let arithmetic = key.reduction.arithmetic(key.data_type, self.caller.ranks);
        let work = Work {
            input: request.input,
            output: request.output,
            geometry: plan.map_or(UNUSED, |plan| plan.geometry),
            protocol: plan.map_or(Protocol::Simple, |plan| plan.protocol),
            arithmetic,
            reducer: Reducer::new(arithmetic.data_type, arithmetic.fold),
            digest: signature.hash(),
            direct: plan.is_some_and(|plan| plan.direct),
            streams: false,
        };
        Ok(Job {
            kernel,
            work,
            record: Record {
                lane: key.lane,
                sequence: 0,
                signature: signature.0,
            },
        })
    }
}
