//! The one way of a call: it is validated and split into requests, and each is planned, bound, numbered and queued.
//!
//! A call that is like an earlier one takes its requests from a cache, and is only numbered and queued.

use roundel_device::arch::cpu::registration::Span;
use roundel_transports::{Lane, Record};
use rustc_hash::FxHashMap;

use super::call_cache::{CachedRequest, CallCache, CallKey};
use super::{Backend, Invocation};
use crate::call::Operation;
use crate::call::element::Reduction;
use crate::call::request::{self, Caller, Request};
use crate::call::stage::{self, Operands};
use crate::plan::signature::{Exchange, Signature};
use crate::plan::{Forced, Key, LinkProperties, Plan, Registry};
use crate::{Algorithm, Call, DataType, Error, Result};

/// The plans that a rank keeps, beside a few for each peer. Programs repeat a few shapes, or else never repeat one.
const MOST_PLANS: usize = 1024;

/// A request can be part of several kinds of call: in place or not, or a send by itself and in each exchange.
const REQUESTS_FOR_A_PLAN: usize = 4;

struct Bound<T> {
    task: T,
    lane: Lane,
    signature: Signature,
    signature_hash: u64,
    reduces: bool,
    needs_separate_input: bool,
}

impl<T> Bound<T> {
    /// The invocation for a request of `call`, with these buffers and this number in its lane.
    #[inline(always)]
    fn invocation(
        &self,
        call: &Call<'_>,
        [input, output]: [Span; 2],
        exchange: Exchange,
        sequence: u64,
    ) -> Invocation {
        Invocation {
            input,
            output,
            is_in_place: call.buffers.in_place && self.reduces,
            factor: (call.reduction == Reduction::PreMulSum).then_some(call.factor),
            record: Record {
                lane: self.lane,
                sequence,
                signature: self.signature.within(exchange).0,
            },
            signature_hash: self.signature_hash ^ exchange.hash,
        }
    }
}

fn needs_separate_input(plan: Option<Plan>) -> bool {
    plan.is_some_and(|plan| plan.algorithm.0.needs.separate_input)
}

/// One end of a send from a rank to itself, until its group has been sealed.
type OwnEnd<T> = (T, Invocation, DataType);

/// One rank. A group is [`Self::begin`], [`Self::prepare`] for each call, [`Self::seal`] and [`Self::commit`].
pub(crate) struct Engine<B: Backend> {
    registry: Registry,
    plans: Vec<Bound<B::Task>>,
    plan_indices: FxHashMap<Key, usize>,
    calls: CallCache,
    /// The requests of the call that is being split, for the cache. `None` stands for a request that it cannot hold.
    new_requests: Vec<Option<CachedRequest>>,
    numbers: Numbers,
    /// Sends to this rank itself, and receives from it.
    own_ends: [Vec<OwnEnd<B::Task>>; 2],
    caller: Caller,
    pub backend: B,
}

impl<B: Backend> Engine<B> {
    pub(crate) fn new(backend: B, registry: Registry) -> Self {
        let endpoint = backend.endpoint();
        let (rank, ranks) = (endpoint.handle().rank(), endpoint.settings().ranks);
        Self {
            registry,
            plans: Vec::new(),
            plan_indices: FxHashMap::default(),
            calls: CallCache::default(),
            new_requests: Vec::new(),
            numbers: Numbers {
                next: vec![0; 1 + 2 * ranks],
                ..Numbers::default()
            },
            own_ends: Default::default(),
            caller: Caller {
                rank,
                ranks,
                token: backend.token(),
            },
            backend,
        }
    }

    pub(crate) fn register(&mut self, algorithm: Algorithm) -> Result<()> {
        self.backend.load(algorithm)?;
        self.forget_plans();
        self.registry.register(algorithm)
    }

    #[cold]
    fn forget_plans(&mut self) {
        (self.plans, self.plan_indices, self.calls) = Default::default();
        self.backend.unbind_all();
    }

    /// Runs or enqueues a group of this rank's calls.
    #[inline(always)]
    pub(crate) fn run<'a>(&mut self, calls: impl IntoIterator<Item = &'a Call<'a>>) -> Result<()> {
        self.begin()?;
        for call in calls {
            self.prepare(call)?;
        }
        self.seal()?;
        // SAFETY: the calls are borrowed until this returns.
        unsafe { B::submit(&mut [self.commit()]) }
    }

    #[inline(always)]
    pub(crate) fn begin(&mut self) -> Result<()> {
        self.numbers.roll_back();
        self.own_ends.iter_mut().for_each(Vec::clear);
        self.backend.begin()?;
        let most = MOST_PLANS + 4 * self.caller.ranks;
        if self.plans.len() > most || self.calls.request_count() > REQUESTS_FOR_A_PLAN * most {
            self.forget_plans();
        }
        Ok(())
    }

    /// Queues a call's requests. The first with each key is planned and connected, but no data moves.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, call: &Call<'_>) -> Result<()> {
        self.backend.admit(call)?;
        let rank = self.caller.rank;
        let Some(requests) = CallKey::of(call, rank).and_then(|key| self.calls.get(key)) else {
            return self.prepare_afresh(call);
        };
        let exchange = self.numbers.exchange(call.operation).unwrap_or_default();
        for request in requests {
            let bound = &self.plans[request.plan];
            let sequence = self.numbers.take(bound.lane.index(rank));
            let invocation =
                bound.invocation(call, request.buffers(&call.buffers), exchange, sequence);
            // SAFETY: the key has the lengths of the buffers, so the request lies within them as it did in the first call.
            unsafe { self.backend.push(&bound.task, &invocation) }?;
        }
        Ok(())
    }

    #[inline(never)]
    fn prepare_afresh(&mut self, call: &Call<'_>) -> Result<()> {
        self.new_requests.clear();
        if let Some(attached) = &call.attached {
            return self.prepare_staged(call, &attached.operands);
        }
        if let Some(calls) = self.registry.recast(call, self.caller)? {
            return calls.iter().try_for_each(|call| self.queue_and_mark(call));
        }
        self.queue_and_mark(call)?;
        if let Some(key) = CallKey::of(call, self.caller.rank)
            && let Some(requests) = self.new_requests.drain(..).collect::<Option<Vec<_>>>()
        {
            self.calls.insert(key, &requests);
        }
        Ok(())
    }

    /// Only a call of one collective can have stages.
    fn prepare_staged(&mut self, call: &Call<'_>, operands: &Operands) -> Result<()> {
        let stages = call.stages()?;
        let Some(epilogue) = stages.epilogue else {
            return self.queue(call, Exchange::default());
        };
        request::split(call, self.caller, |request| {
            let arguments = operands.arguments(epilogue, &stages, &request);
            let arguments = arguments.map_err(|why| stage::refuse(&why))?;
            self.queue(call, Exchange::default())?;
            match arguments.rows {
                0 => Ok(()),
                // SAFETY: the call's key has the epilogue, and a rank's calls name its backend's memory.
                _ => unsafe { self.backend.push_epilogue(epilogue, arguments) },
            }
        })
    }

    fn queue_and_mark(&mut self, call: &Call<'_>) -> Result<()> {
        let exchange = self.numbers.exchange(call.operation);
        self.queue(call, exchange.unwrap_or_default())?;
        // An empty all-gather marks an exchange among the collectives, so that ranks which only send find a mismatch too.
        exchange.map_or(Ok(()), |exchange| {
            self.queue(&Call::all_gather::<u8>(&[], &mut []), exchange)
        })
    }

    fn queue(&mut self, call: &Call<'_>, exchange: Exchange) -> Result<()> {
        request::split(call, self.caller, |request| {
            let key = Key::new(call, &request, &self.registry)?;
            let index = match self.plan_indices.get(&key) {
                Some(&index) => index,
                None => self.bind(&key, &request)?,
            };
            let (bound, buffers) = (&self.plans[index], [request.input, request.output]);
            self.new_requests
                .push(CachedRequest::new(index, buffers, &call.buffers));
            let rank = self.caller.rank;
            if let Operation::Send { peer } | Operation::Recv { peer } = call.operation
                && peer == rank
            {
                let side = usize::from(matches!(call.operation, Operation::Recv { .. }));
                let unnumbered = bound.invocation(call, buffers, exchange, 0);
                self.own_ends[side].push((bound.task, unnumbered, key.data_type));
                return Ok(());
            }
            let sequence = self.numbers.take(key.lane.index(rank));
            let invocation = bound.invocation(call, buffers, exchange, sequence);
            // SAFETY: the request is part of `call`, and a rank's calls name its backend's memory.
            unsafe { self.backend.push(&bound.task, &invocation) }
        })
    }

    /// Plans and connects a new key, and returns its index among the plans.
    #[cold]
    fn bind(&mut self, key: &Key, request: &Request) -> Result<usize> {
        let plan = self.choose(key)?;
        key.log(self.caller.rank, plan);
        let (signature, index) = (Signature::new(key, plan.as_ref()), self.plans.len());
        self.plans.push(Bound {
            task: self.backend.bind(key, plan, request, &mut self.registry)?,
            lane: key.lane,
            signature,
            signature_hash: signature.hash_with(key),
            reduces: key.collective.reduces(),
            needs_separate_input: needs_separate_input(plan),
        });
        self.plan_indices.insert(*key, index);
        Ok(index)
    }

    /// Checks what only the whole group can show.
    #[inline(always)]
    pub(crate) fn seal(&mut self) -> Result<()> {
        if self.own_ends.iter().any(|ends| !ends.is_empty()) {
            self.pair_own_ends()?;
        }
        self.backend.seal()
    }

    /// Queues a copy for each send to this rank itself and its receive.
    #[cold]
    fn pair_own_ends(&mut self) -> Result<()> {
        let (rank, [sends, receives]) = (self.caller.rank, &self.own_ends);
        if sends.len() != receives.len() {
            let (sends, receives) = (sends.len(), receives.len());
            return Err(Error::invalid(format!(
                "rank {rank} has unequal numbers of sends to itself ({sends}) and receives from itself ({receives}); each needs its match in the same group"
            )));
        }
        for (&(task, mut copy, sent_type), &(_, receive, received_type)) in
            sends.iter().zip(receives)
        {
            let shapes = [
                (sent_type, copy.input.size()),
                (received_type, receive.output.size()),
            ];
            if shapes[0] != shapes[1] {
                let [sent, received] = shapes.map(|(data_type, len)| {
                    format!("{} of {}", len / data_type.size(), data_type.name())
                });
                return Err(Error::invalid(format!(
                    "rank {rank} sends itself {sent}, but receives {received}"
                )));
            }
            copy.output = receive.output;
            copy.record.sequence = self.numbers.take(copy.record.lane.index(rank));
            // SAFETY: both buffers are of this group's calls.
            unsafe { self.backend.push(&task, &copy) }?;
        }
        Ok(())
    }

    /// Makes the group's numbers final, for the caller to submit it.
    #[inline(always)]
    pub(crate) fn commit(&mut self) -> &mut B {
        self.numbers.commit();
        &mut self.backend
    }

    pub(crate) fn with_planner<T>(
        &mut self,
        lane: Lane,
        act: impl FnOnce(&mut Registry, &LinkProperties) -> T,
    ) -> T {
        act(&mut self.registry, &self.backend.links(lane))
    }

    fn choose(&mut self, key: &Key) -> Result<Option<Plan>> {
        self.with_planner(key.lane, |registry, links| key.plan(registry, links))
    }

    /// The input and the output of a collective in place, if this rank has both and its algorithm needs them apart.
    pub(crate) fn clashing_buffers(&mut self, call: &Call<'_>) -> Option<[Span; 2]> {
        let mut found = None;
        let outcome = request::split(call, self.caller, |request| {
            let key = Key::new(call, &request, &self.registry)?;
            let clashes = match self.plan_indices.get(&key) {
                Some(&index) => self.plans[index].needs_separate_input,
                None => needs_separate_input(self.choose(&key)?),
            };
            found = clashes.then_some([request.input, request.output]);
            Ok(())
        });
        found.filter(|buffers| outcome.is_ok() && buffers.iter().all(|buffer| buffer.size() > 0))
    }

    /// The plan of a call's longest request that leaves this rank.
    pub(crate) fn plan(&mut self, call: &Call<'_>) -> Result<Option<Plan>> {
        let recast = self.registry.recast(call, self.caller)?;
        // Only a lone rank's call becomes several, and those have no plans.
        let call = match recast.as_deref() {
            Some([]) => return Ok(None),
            Some([first, ..]) => first,
            None => call,
        };
        let mut longest = None::<Plan>;
        request::split(call, self.caller, |request| {
            let plan = self.choose(&Key::new(call, &request, &self.registry)?)?;
            longest = (longest.into_iter().chain(plan)).max_by_key(|plan| plan.geometry.block_len);
            Ok(())
        })?;
        Ok(longest)
    }

    /// The planner's time for a call. Its collectives run in turn, and its sends and receives together.
    pub(crate) fn nanoseconds(&mut self, call: &Call<'_>) -> Result<f64> {
        let recast = self.registry.recast(call, self.caller)?;
        let (mut collectives, mut sends) = (0.0, 0.0_f64);
        for call in recast.as_deref().unwrap_or(std::slice::from_ref(call)) {
            request::split(call, self.caller, |request| {
                let key = Key::new(call, &request, &self.registry)?;
                let time = self
                    .with_planner(key.lane, |registry, links| key.nanoseconds(registry, links))?;
                match key.lane == Lane::COLLECTIVES {
                    true => collectives += time,
                    false => sends = sends.max(time),
                }
                Ok(())
            })?;
        }
        Ok(collectives + sends)
    }

    /// The plan of the last request that started and had one. Its signature tells, at no cost to any call.
    pub(crate) fn last_plan(&mut self) -> Option<Plan> {
        let key = self.backend.endpoint().recent().find_map(|record| {
            let signature = Signature(record.signature);
            let (hash, protocol, channels) = signature.plan()?;
            if signature.has_stages() {
                // It has only marks of them.
                let mut known = self.plan_indices.iter();
                return known.find_map(|(key, &index)| {
                    (self.plans[index].signature == signature).then_some(*key)
                });
            }
            let forced = Forced {
                algorithm: self.registry.with_hash(hash),
                protocol: Some(protocol),
                channels: Some(channels as usize),
            };
            Some(Key {
                force: Some(forced),
                ..signature.key(record.lane)?
            })
        })?;
        self.choose(&key).ok()?
    }
}

/// Counts a rank's requests in each lane, and its exchanges. Those of a group that is refused do not count.
#[derive(Default)]
struct Numbers {
    /// By lane.
    next: Vec<u64>,
    /// The lane of each request since the last commit.
    uncommitted: Vec<usize>,
    exchanges: u32,
    committed_exchanges: u32,
}

impl Numbers {
    #[inline(always)]
    fn take(&mut self, lane: usize) -> u64 {
        let number = self.next[lane];
        self.next[lane] = number + 1;
        self.uncommitted.push(lane);
        number
    }

    #[inline(always)]
    fn exchange(&mut self, operation: Operation<'_>) -> Option<Exchange> {
        let number = self.exchanges.wrapping_add(1);
        Exchange::of(operation, number).inspect(|_| self.exchanges = number)
    }

    #[inline(always)]
    fn commit(&mut self) {
        self.uncommitted.clear();
        self.committed_exchanges = self.exchanges;
    }

    #[inline(always)]
    fn roll_back(&mut self) {
        while let Some(lane) = self.uncommitted.pop() {
            self.next[lane] -= 1;
        }
        self.exchanges = self.committed_exchanges;
    }
}
