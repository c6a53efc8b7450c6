"""One rank's communicators in a process group, from joining to leaving."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from roundel import Communicator, _native
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from . import _checks
from ._calls import Peers
from ._error import RoundelError, translated
from ._gpu import Gpu, Pair
from ._rendezvous import share_ids
from ._threads import Courier, Sequencer
from ._types import explaining
from ._work import Work

# How long a rank that leaves because of an exception waits for its sends and its GPU.
SECONDS_OF_GRACE = 5.0


class Made(threading.local):
    #: The works that this thread has made in the group's current call, or `None` outside one.
    works: list[Work] | None = None


class Member:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, options: dict[str, Any]) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._process, self._store, self._options = os.getpid(), store, options
        self.made = Made()
        #: How many calls it has made.
        self.calls = 0
        #: Whether the group's GPU communicator was made with the group, and so carries every send.
        self.is_eager = False
        host_id, mailbox_id, self._gpu_id = share_ids(store, rank, size, timeout, 3)
        self.host = translated(lambda: Communicator(host_id, rank, size, timeout=timeout, **options))
        self.courier = Courier(_native.Mailbox(mailbox_id, rank, size, timeout))
        self.gpu = Gpu(self._join_on_gpu)
        self._sequencer = Sequencer(self.host)
        atexit.register(self._leave_at_exit)

    def _join_on_gpu(self, device: torch.device, pair: Pair) -> Communicator:
        id, rank, size = self._gpu_id, self.rank, self.size
        if pair is not None:
            rank, size = pair.index(rank), 2
            [id] = share_ids(PrefixStore(f"pair {pair}/", self._store), rank, size, self.timeout, 1)
        return Communicator(id, rank, size, device=device, timeout=self.timeout, **self._options)

    def among(self, ranks: Sequence[int], name: str, timeout: timedelta | None = None) -> "Member":
        """This rank in a new group of those, which needs nothing of the others."""
        store, rank = PrefixStore(f"{name} {list(ranks)}/", self._store), ranks.index(self.rank)
        return Member(store, rank, len(ranks), timeout or self.timeout, self._options)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        translated(lambda: self.host.set_timeout(timeout))
        self.gpu.set_timeout(timeout)

    def submit(
        self,
        name: str,
        job: Callable[[Peers], None],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        options: object,
        pair: Pair = None,
    ) -> Work:
        """Runs a call, in its turn on the host or on a GPU's stream."""
        _checks.ungrouped()
        work, tensors = Work(f"{name} on rank {self.rank}", outputs), [*outputs, *inputs]
        is_async: bool = getattr(options, "asyncOp", True)
        # Options that set no timeout have a negative one.
        timeout: timedelta = getattr(options, "timeout", self.timeout)

        def run(comm: Communicator) -> None:
            is_own = timeout.total_seconds() > 0 and timeout != self.timeout
            if is_own:
                comm.set_timeout(timeout)
            try:
                job(Peers(comm.rank, comm.ranks, comm))
            finally:
                if is_own:
                    comm.set_timeout(self.timeout)

        if tensors and tensors[0].is_cuda:
            self.gpu.enqueue(run, work, tensors, is_async, pair)
        else:
            self._sequencer.submit(partial(explaining, partial(run, self.host)), work, is_async)
        return work

    def abort(self) -> None:
        self.host.abort()
        self.courier.abort()
        self.gpu.each(lambda comm: comm.abort())
        with suppress(RoundelError):
            self.leave()

    def leave(self) -> None:
        """Waits for the collectives and the sends.

        Only a GPU's fault is raised, since each call on the host has had its own.
        """
        atexit.unregister(self._leave_at_exit)
        # After an exception, the receives that the sends need may never come.
        seconds = self.timeout.total_seconds() if sys.exc_info()[1] is None else SECONDS_OF_GRACE
        self._sequencer.close()
        with suppress(RoundelError):
            translated(self.host.destroy)
        try:
            self.gpu.each(lambda comm: comm.destroy())
        finally:
            self.courier.close(seconds)

    def _leave_at_exit(self) -> None:
        # A forked child has none of the threads.
        if os.getpid() != self._process:
            return
        try:
            if hasattr(sys, "last_value"):
                self._abort_at_exit()
            else:
                self.leave()
        except RuntimeError as error:
            # Python would ignore an exception here, and later exit handlers could save a failed kernel's output.
            print(f"roundel: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    def _abort_at_exit(self) -> None:
        """Raises instead if that would release a stream whose calls have not all succeeded."""
        self.host.abort()
        self.courier.abort()
        self.gpu.expect_success(SECONDS_OF_GRACE)
        self.abort()
