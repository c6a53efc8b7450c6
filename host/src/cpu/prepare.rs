//! Turns calls into jobs: validates, plans and connects them. No data moves.

use roundel_device::arch::cpu::reduce::Reducer;
use roundel_device::arch::cpu::{Express, Work, looks_ahead, streaming_len};
use roundel_device::geometry::{Blocks, Geometry};
use roundel_transports::{Lane, Record};

use super::Engine;
use super::job::Job;
use super::queue::End;
use crate::call::{Force, Operation};
use crate::element::Reduction;
use crate::plan::{self, Plan, Problem, Reach};
use crate::request::{self, Request};
use crate::signature::Signature;
use crate::{Call, Collective, DataType, Error, Protocol, Result, Transport};

const MEMO_LEN: usize = 128;

/// All that decides a job, apart from its buffers and factor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    block_len: usize,
    lane: Lane,
    root: usize,
    collective: Collective,
    data_type: DataType,
    reduction: Reduction,
    force: Option<Forced>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Forced {
    /// By its place in the registry.
    algorithm: Option<usize>,
    protocol: Option<Protocol>,
    channels: Option<usize>,
}

impl Key {
    /// Its place in the memo. Keys that differ only in what is left out here merely take turns.
    #[inline(always)]
    fn place(&self) -> usize {
        let lane =
            self.lane
                .pair()
                .map_or(self.root, |[sender, receiver]| sender << 12 | receiver) as u64;
        let kind =
            (self.collective as u64) << 8 | (self.data_type as u64) << 4 | self.reduction as u64;
        let mixed =
            (self.block_len as u64 ^ lane << 28 ^ kind << 52).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> (64 - MEMO_LEN.ilog2())) as usize
    }
}

/// Recent jobs. Programs repeat a few shapes, and planning one takes as long as a small call.
pub(super) struct Memo(Box<[Option<(Key, Prepared)>; MEMO_LEN]>);

/// A job, and its short way if it has one.
pub(super) type Prepared = (Job, Option<Express>);

impl Default for Memo {
    fn default() -> Self {
        Self(Box::new([const { None }; MEMO_LEN]))
    }
}

impl Memo {
    #[inline(always)]
    pub fn get(&self, key: &Key) -> Option<&Prepared> {
        match &self.0[key.place()] {
            Some((known, job)) if known == key => Some(job),
            _ => None,
        }
    }

    pub fn insert(&mut self, key: Key, job: Prepared) -> &Prepared {
        &self.0[key.place()].insert((key, job)).1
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
    #[inline(always)]
    pub fn prepare(&mut self, call: &Call<'_>) -> Result<()> {
        request::split(
            call,
            self.caller,
            #[inline(always)]
            |request| {
                let key = self.key(call, &request)?;
                let (job, _) = match self.memo.get(&key) {
                    Some(job) => job,
                    None => {
                        let job = self.new_job(&key, &request)?;
                        self.memo.insert(key, job)
                    }
                };
                let end = match call.operation {
                    Operation::Send { .. } => Some(End::Send),
                    Operation::Recv { .. } => Some(End::Recv),
                    _ => None,
                };
                let work = &mut self.queue.push(job, end).work;
                (work.input, work.output) = (request.input, request.output);
                // In place, reading the input has already brought each line in.
                work.streams &= !call.buffers.in_place;
                if call.reduction == Reduction::PreMulSum {
                    work.arithmetic.scale = call.factor;
                }
                Ok(())
            },
        )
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

    #[inline(always)]
    pub(super) fn key(&self, call: &Call<'_>, request: &Request) -> Result<Key> {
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
            force: match call.force {
                Force {
                    algorithm: None,
                    protocol: None,
                    channels: None,
                } => None,
                Force {
                    algorithm,
                    protocol,
                    channels,
                } => {
                    let algorithm = algorithm
                        .map(|name| self.registry.find(collective, name))
                        .transpose()?;
                    Some(Forced {
                        algorithm,
                        protocol,
                        channels,
                    })
                }
            },
        })
    }

    /// Nothing, if no message is needed.
    fn choose(&mut self, key: &Key) -> Result<Option<Plan>> {
        let Key {
            collective,
            root,
            block_len,
            force,
            ..
        } = *key;
        let Forced {
            algorithm,
            protocol,
            channels,
        } = force.unwrap_or_default();
        plan::check_channels(channels)?;
        let is_local = match key.lane.pair() {
            None => self.caller.ranks == 1,
            Some([sender, receiver]) => sender == receiver,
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
        // An empty collective sends nothing, but what it forces must still be possible.
        let plan = plan::choose(&mut self.registry, self.endpoint.settings(), &problem)?;
        Ok(Some(plan).filter(|_| block_len > 0 || key.lane.pair().is_some()))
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
        match key.lane.pair() {
            None => match self.endpoint.process_count() {
                1 => Reach::AllLinks,
                count if count < self.caller.ranks => Reach::SomeLinks,
                _ => Reach::NoLink,
            },
            Some([sender, receiver]) => {
                let is_near = |rank| self.endpoint.transport(rank) == Transport::P2p;
                if is_near(sender) && is_near(receiver) {
                    Reach::AllLinks
                } else {
                    Reach::NoLink
                }
            }
        }
    }

    #[cold]
    pub(super) fn new_job(&mut self, key: &Key, request: &Request) -> Result<Prepared> {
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
            streams: request.output.size() >= streaming_len(plan.is_some_and(|plan| !plan.direct)),
            looks_ahead: looks_ahead(key.block_len),
        };
        let express = kernel.and_then(|kernel| match &self.kernels.all[kernel].parts[..] {
            [part] => Express::new(&part.role, &work),
            _ => None,
        });
        let record = Record {
            lane: key.lane,
            sequence: 0,
            signature: signature.0,
        };
        Ok((
            Job {
                kernel,
                work,
                record,
            },
            express,
        ))
    }
}
