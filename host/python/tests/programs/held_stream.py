"""A stand-in for a GPU whose kernel has failed and holds its stream. The argument says what the program then does."""

import atexit
import sys

import pytest
import torch.distributed as dist
from roundel_torch import RoundelError


class FailedGpu:
    is_released = False

    def _raise_fault(self):
        raise RoundelError("rank 1 has not made the call", "Timeout", 1)

    def abort(self):
        self.is_released = True

    def synchronize(self):
        self.is_released = True
        self._raise_fault()

    destroy = synchronize


gpu = FailedGpu()
atexit.register(lambda: print("saved stale data" if gpu.is_released else "blocked"))
dist.init_process_group("roundel", store=dist.HashStore(), world_size=1, rank=0)
dist.group.WORLD.member.gpu._comms[None] = gpu
for async_op in [False, True] * (sys.argv[1] == "barrier"):
    with pytest.raises(RoundelError, match="rank 1 has not made the call"):
        dist.barrier(async_op=async_op)
print("ran", flush=True)
if sys.argv[1] == "raise":
    raise KeyError("an unrelated failure")
