"""One rank's communicators in a process group, from joining to leaving."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from . import _native
from ._error import RoundelError
from ._moves import Peers
from ._rendezvous import share_ids
from ._threads import Courier, Sequencer
from ._work import Work

# How long a rank that leaves waits for its sends, and one that exits for its collectives on the host.
SECONDS_OF_GRACE = 5.0


class Member:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._process = os.getpid()
        host_id, mailbox_id, self._gpu_id = share_ids(store, rank, size, timeout, 3)
        self._host = _native.Rank(host_id, rank, size, timeout, None)
        self.courier = Courier(_native.Mailbox(mailbox_id, rank, size, timeout))
        self._gpu: tuple[torch.device, _native.Rank] | None = None
        self._sequencer = Sequencer()
        atexit.register(self._leave_at_exit)

    def _on_gpu(self, device: torch.device) -> _native.Rank:
        if self._gpu is None:
            self._gpu = (device, _native.Rank(self._gpu_id, self.rank, self.size, self.timeout, device.index))
        if self._gpu[0] != device:
            raise ValueError(f"rank {self.rank} has used {self._gpu[0]} in this process group, and cannot use {device}")
        return self._gpu[1]

    def submit(
        self,
        name: str,
        job: Callable[[Peers], None],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        options: object,
    ) -> Work:
        """Runs a collective, in its turn on the host or on a GPU's current stream."""
        work = Work(f"{name} on rank {self.rank}", outputs)
        # Options that set no timeout have a negative one.
        own_timeout: timedelta = getattr(options, "timeout", self.timeout)
        timeout = own_timeout if own_timeout.total_seconds() > 0 else self.timeout
        tensors = [*outputs, *inputs]
        if tensors and tensors[0].is_cuda:
            gpu, stream = self._on_gpu(tensors[0].device), torch.cuda.current_stream(tensors[0].device)
            for tensor in tensors:
                # The caller may drop it, and the stream that made it may be another.
                if not tensor.is_sparse:
                    tensor.record_stream(stream)
            job(Peers(self.rank, self.size, lambda calls: gpu.run(calls, stream.cuda_stream, timeout)))
            work.check = gpu.check
            work.finish()
        else:
            peers = Peers(self.rank, self.size, lambda calls: self._host.run(calls, 0, timeout))
            self._sequencer.submit(lambda: job(peers), work, getattr(options, "asyncOp", True))
        return work

    def synchronize_gpu(self) -> None:
        if self._gpu is not None:
            self._gpu[1].synchronize()

    def abort(self) -> None:
        self._host.abort()
        self.courier.abort()
        if self._gpu is not None:
            self._gpu[1].abort()
        with suppress(RoundelError):
            self.leave()

    def leave(self) -> None:
        """Waits for the collectives. Only a GPU's fault is raised, since each call on the host has had its own."""
        atexit.unregister(self._leave_at_exit)
        self._sequencer.close()
        self.courier.close(SECONDS_OF_GRACE)
        with suppress(RoundelError):
            self._host.destroy()
        if self._gpu is not None:
            self._gpu[1].destroy()

    def _leave_at_exit(self) -> None:
        # A forked child has none of the threads.
        if os.getpid() != self._process:
            return
        if hasattr(sys, "last_value") or not self._sequencer.close(SECONDS_OF_GRACE):
            self.abort()
            return
        try:
            self.leave()
        except RoundelError as error:
            # A kernel has failed, and Python would ignore an exception here and report success.
            print(f"roundel: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)
