"""The interface that PyTorch calls, from Python and from C++."""

# mypy: disable-error-code="override, assignment"
# The base class is C++, and its stubs have overloads that one Python signature cannot match.

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from . import _checks, _moves, _reductions
from ._calls import NOTHING, Call, joined
from ._error import RoundelError
from ._member import Member
from ._moves import Peers
from ._reductions import Operator
from ._work import Work, all_of

Tensors = Sequence[Tensor]
Job = Callable[[Peers], None]

CPU = torch.device("cpu")
# Beyond the tags that PyTorch can pass, which are C ints.
BARRIER_TAG = 1 << 40


class ProcessGroupRoundel(dist.ProcessGroup):
    supports_coalescing = supports_splitting = supports_time_estimate = supports_shrinking = False

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[arg-type, call-arg, unused-ignore]
        self._member = Member(store, rank, size, timeout)
        self._rank, self._size, self._name, self._description = rank, size, "", ""
        self._coalesced: list[Work] | None = None

    def _submit(self, name: str, jobs: Sequence[Job], outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        def run_all(peers: Peers) -> None:
            for job in jobs:
                job(peers)

        _checks.usable([*outputs, *inputs], allows_sparse=name == "all_reduce")
        return self._note(self._member.submit(name, run_all, outputs, inputs, opts))

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _root(self, opts: Any) -> int:
        return _checks.rank_in(self._size, "root", getattr(opts, "rootRank", opts or 0))

    @staticmethod
    def _operator(opts: Any, tensor: Tensor) -> Operator:
        return Operator.of(dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts), tensor)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_checks.only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        def job(tensor: Tensor, op: Operator) -> Job:
            return lambda peers: _reductions.all_reduce(peers, tensor, op)

        return self._submit(
            "all_reduce", [job(each, self._operator(opts, each)) for each in tensors], tensors, [], opts
        )

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root = _checks.only(tensors), self._root(opts)
        op, output = self._operator(opts, tensor), tensor if root == self._rank else None

        def job(peers: Peers) -> None:
            _reductions.reduce(peers, "reduce", output, tensor, op, root)

        return self._submit("reduce", [job], tensors, [], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def job(output: Tensor, input: Tensor) -> Job:
            _checks.same_type([output, input])
            _checks.count_is("input", input, output.numel() * self._size)
            op = self._operator(opts, input)
            return lambda peers: _reductions.reduce(peers, "reduce_scatter", output, input, op)

        return self._submit(
            "reduce_scatter", [job(*pair) for pair in zip(outputs, inputs, strict=True)], outputs, inputs, opts
        )

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, parts = _checks.only(outputs), _checks.one_for_each(self._size, "input", inputs[0])
        _checks.same_type([output, *parts])
        _checks.count_is("output", output, parts[self._rank].numel())
        op = self._operator(opts, output)

        def job(peers: Peers) -> None:
            if all(part.numel() == output.numel() for part in parts):
                _reductions.reduce(peers, "reduce_scatter", output, joined(parts), op)
                return
            for root, part in enumerate(parts):
                _reductions.reduce(peers, "reduce", output if root == peers.rank else None, part, op, root)

        return self._submit("reduce_scatter", [job], outputs, parts, opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensor, root = _checks.only(tensors), self._root(opts)
        return self._submit("broadcast", [lambda peers: _moves.broadcast(peers, tensor, root)], [tensor], [], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def job(output: Tensor, input: Tensor) -> Job:
            _checks.same_type([output, input])
            _checks.count_is("output", output, input.numel() * self._size)
            return lambda peers: _moves.single(peers, "all_gather", output, input)

        return self._submit(
            "all_gather", [job(*pair) for pair in zip(outputs, inputs, strict=True)], outputs, inputs, opts
        )

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        def job(parts: Tensors, input: Tensor) -> Job:
            _checks.same_type([input, *_checks.one_for_each(self._size, "output", parts)])
            _checks.count_is("input", input, parts[self._rank].numel())
            return lambda peers: _moves.all_gather(peers, parts, input)

        jobs = [job(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._submit("all_gather", jobs, [part for parts in outputs for part in parts], inputs, opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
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

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        input, root = _checks.only(inputs), self._root(opts)
        parts = self._parts_at_root("output", outputs, input, root)
        return self._submit("gather", [lambda peers: _moves.gather(peers, parts, input, root)], parts, inputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root, whole = self._root(opts), None
        if root == self._rank:
            whole = output
            _checks.same_type([output, input])
            _checks.count_is("output", output, input.numel() * self._size)

        def job(peers: Peers) -> None:
            _moves.single(peers, "gather", whole, input, root)

        return self._submit("gather", [job], [output], [input], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, root = _checks.only(outputs), self._root(opts)
        parts = self._parts_at_root("input", inputs, output, root)
        return self._submit("scatter", [lambda peers: _moves.scatter(peers, output, parts, root)], outputs, parts, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        _checks.same_type([output, input])
        sides = [("input", input, input_rows), ("output", output, output_rows)]
        counts = [_checks.part_counts(self._size, *side) for side in sides]

        def job(peers: Peers) -> None:
            _moves.all_to_all_single(peers, output, input, counts)

        return self._submit("all_to_all", [job], [output], [input], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        _checks.one_for_each(self._size, "output", outputs)
        _checks.same_type([*outputs, *_checks.one_for_each(self._size, "input", inputs)])
        return self._submit(
            "all_to_all", [lambda peers: _moves.all_to_all(peers, outputs, inputs)], outputs, inputs, opts
        )

    def barrier(self, opts: Any = None) -> Work:
        """It also waits for this rank's collectives on its GPU, and raises their fault."""

        def job(peers: Peers) -> None:
            self._member.synchronize_gpu()
            peers.run([Call("barrier", "uint8", NOTHING, NOTHING)])

        return self._note(self._member.submit("barrier", job, [], [], opts))

    def _post(
        self, tensor: Tensor, is_send: bool, peer: int | None, tag: int, timeout: timedelta | None = None
    ) -> Work:
        _checks.usable([tensor])
        timeout = timeout or self._member.timeout
        other = "any rank" if peer is None else f"rank {_checks.rank_in(self._size, 'peer', peer)}"
        description = f"rank {self._rank}'s {'send to' if is_send else 'receive from'} {other}"
        # Where a peer is named, the native error comes first and says more; unless other messages keep it away.
        work = Work(
            description, [tensor], timeout if peer in (None, self._rank) else 2 * timeout + timedelta(seconds=5)
        )
        work.give_up = self._member.courier.abort
        self._member.courier.post(work, tensor, is_send, peer, tag, timeout)
        return self._note(work)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._post(_checks.only(tensors), True, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._post(_checks.only(tensors), False, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._post(_checks.only(tensors), False, None, tag)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Rank 0 always names all the ranks that are late."""
        timeout, nothing = timeout or self._member.timeout, torch.empty(0, device=CPU)
        if self._rank != 0:
            self._post(nothing, True, 0, BARRIER_TAG).wait()
            self._post(nothing, False, 0, BARRIER_TAG).wait()
            return
        deadline, late = time.monotonic() + timeout.total_seconds(), []
        arrivals = {peer: self._post(nothing, False, peer, BARRIER_TAG, 2 * timeout) for peer in range(1, self._size)}
        for peer, arrival in arrivals.items():
            try:
                arrival.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
            except RoundelError:
                if arrival.exception() is not None:
                    raise
                late.append(peer)
        if late:
            self._member.courier.abort()
            raise RoundelError.late(late, f"reach the monitored barrier in {timeout}")
        all_of([self._post(nothing, True, peer, BARRIER_TAG) for peer in arrivals]).wait()

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced, None
        return all_of(works or [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.timeout = timeout

    def abort(self) -> None:
        self._member.abort()

    def shutdown(self) -> None:
        self._member.leave()

    def _get_backend(self, device: torch.device) -> "ProcessGroupRoundel":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        # `monitored_barrier` needs the CPU here. But during set-up, any device makes PyTorch seek a C++ backend.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [CPU, torch.device("cuda")] if torch.cuda.is_available() else [CPU]

    def getBackendName(self) -> str:
        return "roundel"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # The names that C++ uses, and those of earlier versions.
    recvAnysource = recv_anysource
    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
