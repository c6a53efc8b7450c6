"""The interface that PyTorch's dispatcher calls."""

# mypy: disable-error-code="override, assignment"
# The base class is C++, and its stubs have overloads that one Python signature cannot match.

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._C._distributed_c10d import Backend
from torch.distributed.distributed_c10d import SHRINK_ABORT

from . import _checks, _clock, _moves, _reductions
from ._calls import Peers, joined
from ._error import RoundelError
from ._gpu import Pair
from ._member import Member
from ._moves import Transfer
from ._profiler import profiled
from ._reductions import Operator
from ._work import Work, all_of, untraced

Tensors = Sequence[Tensor]
Job = Callable[[Peers], None]

CPU = torch.device("cpu")
# Beyond the tags that PyTorch can pass, which are C ints.
BARRIER_TAG = 1 << 40


class BackendRoundel(Backend):
    # Each of these, and `options`, must be defined: the base class's own would call itself until the stack overflowed.
    supports_coalescing = supports_time_estimate = supports_reconfigure = supports_window = False
    supports_splitting = supports_shrinking = True

    def __init__(self, member: Member, device_type: str) -> None:
        super().__init__(member.rank, member.size)
        self.member, self._made, self._rank, self._size = member, member.made, member.rank, member.size
        # With this, `batch_isend_irecv` coalesces its calls, and gives one work for them all.
        self.supports_coalescing = device_type == "cuda"
        self._coalesced: list[Work] | None = None
        self._batch: list[tuple[Transfer, Work]] = []

    @property
    def options(self) -> Backend.Options:
        return Backend.Options("roundel", self.member.timeout)

    def _submit(self, name: str, jobs: Sequence[Job], outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        def run_all(peers: Peers) -> None:
            for job in jobs:
                job(peers)

        _checks.usable([*outputs, *inputs], allows_sparse=name == "all_reduce")
        return self._note(name, inputs or outputs, lambda: self.member.submit(name, run_all, outputs, inputs, opts))

    def _note(self, name: str, tensors: Tensors, start: Callable[[], Work]) -> Work:
        """Starts a call, numbers it and shows it to the profiler."""
        work = profiled(name, tensors, start) if _profiler_enabled() else start()
        work.number = self.member.calls = self.member.calls + 1
        return self._hand_over(work)

    def _hand_over(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        if self._made.works is not None:
            self._made.works.append(work)
        return work

    def _root(self, opts: Any) -> int:
        return _checks.rank_in(self._size, "root", opts.rootRank)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, member = _checks.only(tensors), self.member
        # Inference makes this call twice in each layer, so one that needs no copy, thread or event skips them.
        is_plain = not (opts.asyncOp or _profiler_enabled()) and opts.timeout.days < 0
        if not (is_plain and _reductions.all_reduce_at_once(member.host, tensor, opts.reduceOp)):
            return self.allreduce_coalesced(tensors, opts)
        work = Work("all_reduce", tensors)
        work.has_ended = work.is_settled = True
        work.number = member.calls = member.calls + 1
        return self._hand_over(work)

    allreduce_sparse = allreduce

    @untraced
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        def job(tensor: Tensor, op: Operator) -> Job:
            return lambda peers: _reductions.all_reduce(peers, tensor, op)

        return self._submit(
            "all_reduce", [job(each, Operator.of(opts.reduceOp, each)) for each in tensors], tensors, [], opts
        )

    @untraced
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, root = _checks.only(tensors), self._root(opts)
        op, output = Operator.of(opts.reduceOp, tensor), tensor if root == self._rank else None

        def job(peers: Peers) -> None:
            _reductions.reduce(peers, "reduce", output, tensor, op, root)

        return self._submit("reduce", [job], tensors, [], opts)

    @untraced
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @untraced
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        def job(output: Tensor, input: Tensor) -> Job:
            _checks.same_type([output, input])
            _checks.count_is("input", input, output.numel() * self._size)
            op = Operator.of(opts.reduceOp, input)
            return lambda peers: _reductions.reduce(peers, "reduce_scatter", output, input, op)

        return self._submit(
            "reduce_scatter", [job(*pair) for pair in zip(outputs, inputs, strict=True)], outputs, inputs, opts
        )

    @untraced
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, parts = _checks.only(outputs), _checks.one_for_each(self._size, "input", inputs[0])
        _checks.same_type([output, *parts])
        _checks.count_is("output", output, parts[self._rank].numel())
        op = Operator.of(opts.reduceOp, output)

        def job(peers: Peers) -> None:
            if all(part.numel() == output.numel() for part in parts):
                _reductions.reduce(peers, "reduce_scatter", output, joined(parts), op)
                return
            for root, part in enumerate(parts):
                _reductions.reduce(peers, "reduce", output if root == peers.rank else None, part, op, root)

        return self._submit("reduce_scatter", [job], outputs, parts, opts)

    @untraced
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        tensor, root = _checks.only(tensors), self._root(opts)
        return self._submit("broadcast", [lambda peers: _moves.broadcast(peers, tensor, root)], [tensor], [], opts)

    @untraced
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @untraced
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        def job(output: Tensor, input: Tensor) -> Job:
            _checks.same_type([output, input])
            _checks.count_is("output", output, input.numel() * self._size)
            return lambda peers: _moves.single(peers, "all_gather", output, input)

        return self._submit(
            "all_gather", [job(*pair) for pair in zip(outputs, inputs, strict=True)], outputs, inputs, opts
        )

    @untraced
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        def job(parts: Tensors, input: Tensor) -> Job:
            _checks.same_type([input, *_checks.one_for_each(self._size, "output", parts)])
            _checks.count_is("input", input, parts[self._rank].numel())
            return lambda peers: _moves.all_gather(peers, parts, input)

        jobs = [job(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._submit("all_gather", jobs, [part for parts in outputs for part in parts], inputs, opts)

    @untraced
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        """Its outputs go by rank first."""
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def _parts_at_root(self, name: str, lists: Sequence[Tensors], block: Tensor, root: int) -> Tensors:
        if root != self._rank:
            return []
        parts = _checks.one_for_each(self._size, name, lists[0] if lists else [])
        _checks.same_type([block, *parts])
        for part in parts:
            _checks.count_is(f"{name} for a rank", part, block.numel())
        return parts

    @untraced
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        input, root = _checks.only(inputs), self._root(opts)
        if root == self._rank and outputs and [part.numel() for part in outputs[0]] == [input.numel() * self._size]:
            return self._gather_single(outputs[0][0], input, opts)
        parts = self._parts_at_root("output", outputs, input, root)
        return self._submit("gather", [lambda peers: _moves.gather(peers, parts, input, root)], parts, inputs, opts)

    def _gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        """The root's end of the group's `gather_single`."""
        _checks.same_type([output, input])

        def job(peers: Peers) -> None:
            _moves.single(peers, "gather", output, input, peers.rank)

        return self._submit("gather", [job], [output], [input], opts)

    @untraced
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, root = _checks.only(outputs), self._root(opts)
        parts = self._parts_at_root("input", inputs, output, root)
        return self._submit("scatter", [lambda peers: _moves.scatter(peers, output, parts, root)], outputs, parts, opts)

    @untraced
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any
    ) -> Work:
        _checks.same_type([output, input])
        sides = [("input", input, input_rows), ("output", output, output_rows)]
        counts = [_checks.part_counts(self._size, *side) for side in sides]

        def job(peers: Peers) -> None:
            _moves.all_to_all_single(peers, output, input, counts)

        return self._submit("all_to_all", [job], [output], [input], opts)

    @untraced
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        _checks.one_for_each(self._size, "output", outputs)
        _checks.same_type([*outputs, *_checks.one_for_each(self._size, "input", inputs)])
        return self._submit(
            "all_to_all", [lambda peers: _moves.all_to_all(peers, outputs, inputs)], outputs, inputs, opts
        )

    @untraced
    def barrier(self, opts: Any) -> Work:
        """It also waits for this rank's collectives on its GPU, and raises their fault."""
        # This is on the caller's thread even with `async_op`, since nobody need ever look at a work's error, and
        # a fault that has been raised no longer holds its stream.
        self.member.gpu.each(lambda comm: comm.synchronize())

        def job(peers: Peers) -> None:
            peers.comm.barrier()

        return self._note("barrier", [], lambda: self.member.submit("barrier", job, [], [], opts))

    def _post(
        self, tensor: Tensor, is_send: bool, peer: int | None, tag: int, timeout: timedelta | None = None
    ) -> Work:
        _checks.usable([tensor])
        timeout = timeout or self.member.timeout
        other = "any rank" if peer is None else f"rank {_checks.rank_in(self._size, 'peer', peer)}"
        description = f"rank {self._rank}'s {'send to' if is_send else 'receive from'} {other}"
        # Where a peer is named, the native error comes first and says more; unless other messages keep it away.
        work = Work(
            description, [tensor], timeout if peer in (None, self._rank) else 2 * timeout + timedelta(seconds=5)
        )
        work.give_up = self.member.courier.abort
        self.member.courier.post(work, tensor, is_send, peer, tag, timeout)
        return work

    def _transfer(self, transfer: Transfer, tag: int) -> Work:
        tensor, is_send, peer = transfer
        name = "send" if is_send else "recv"
        is_batched = self._coalesced is not None
        if not tensor.is_cuda or tag != 0 or (peer == self._rank and not is_batched):
            return self._note(name, [tensor], lambda: self._post(tensor, is_send, peer, tag))
        _checks.usable([*(first.tensor for first, _ in self._batch[:1]), tensor])
        _checks.rank_in(self._size, "peer", peer)
        if is_batched:
            work = Work(f"rank {self._rank}'s {name} in a batch", [tensor], self.member.timeout)
            self._batch.append((transfer, work))
            return self._hand_over(work)
        if self.member.is_eager:
            return self._transfer_on_gpu(name, [transfer], None)
        low, high = sorted([self._rank, peer])
        return self._transfer_on_gpu(name, [Transfer(tensor, is_send, int(peer == high))], (low, high))

    def _transfer_on_gpu(self, name: str, transfers: Sequence[Transfer], pair: Pair) -> Work:
        def job(peers: Peers) -> None:
            _moves.transfer(peers, transfers)

        tensors = [transfer.tensor for transfer in transfers]
        return self._note(name, tensors, lambda: self.member.submit(name, job, tensors, [], None, pair))

    @untraced
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer(Transfer(_checks.only(tensors), True, peer), tag)

    @untraced
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer(Transfer(_checks.only(tensors), False, peer), tag)

    @untraced
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        tensor = _checks.only(tensors)
        if tensor.is_cuda and tag == 0:
            raise ValueError("on a GPU, a receive from any rank and its sends need a tag other than 0")
        return self._note("recvAnySource", tensors, lambda: self._post(tensor, False, None, tag))

    @untraced
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Rank 0 always names all the ranks that are late."""
        timeout = opts.timeout if opts.timeout.days >= 0 else self.member.timeout
        nothing = torch.empty(0, dtype=torch.uint8, device=CPU)
        if self._rank != 0:
            # Rank 0 may wait longer for the last rank than the group's timeout.
            for is_send in (True, False):
                self._post(nothing, is_send, 0, BARRIER_TAG, max(timeout, self.member.timeout)).wait()
            return
        arrivals = {peer: self._post(nothing, False, peer, BARRIER_TAG, 2 * timeout) for peer in range(1, self._size)}
        all_arrived = threading.Event()
        everyone = all_of(list(arrivals.values()))
        everyone.heed()
        everyone.when_ended(all_arrived.set)
        _clock.wait_for(all_arrived.wait, timeout.total_seconds())
        late = [peer for peer, arrival in arrivals.items() if not arrival.is_completed()]
        for arrival in arrivals.values():
            if (error := arrival.exception()) is not None:
                raise error
        if late:
            self.member.courier.abort()
            raise RoundelError.late(late, f"reach the monitored barrier in {timeout}")
        all_of([self._post(nothing, True, peer, BARRIER_TAG) for peer in arrivals]).wait()

    def start_coalescing(self) -> None:
        self._coalesced, self._batch = [], []

    @untraced
    def end_coalescing(self) -> Work:
        works, batch, self._coalesced, self._batch = self._coalesced, self._batch, None, []
        if batch:
            whole = self._transfer_on_gpu("coalesced", [transfer for transfer, _ in batch], None)
            for _, work in batch:
                work.overlaps, work.check = whole.overlaps, whole.check
                work.finish()
        return self._hand_over(all_of(works or []))

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.member.gpu.communicator(device)
        self.member.is_eager = True

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing of the ranks that it leaves out."""

    def shrink(self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: object = None) -> Backend:
        if opts_override is not None:
            raise TypeError("a shrunk group keeps its parent's options")
        if shrink_flags & SHRINK_ABORT:
            self.member.abort()
        left = [rank for rank in range(self._size) if rank not in ranks_to_exclude]
        return BackendRoundel(self.member.among(left, "shrunk"), "cpu")

    def _get_sequence_number_for_group(self) -> int:
        return self.member.calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.set_timeout(timeout)

    @untraced
    def abort(self) -> None:
        self.member.abort()

    @untraced
    def shutdown(self) -> None:
        self.member.leave()

    def getBackendName(self) -> str:
        return "roundel"
