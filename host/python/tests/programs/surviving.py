"""The manual's recipe for going on after a lost rank, which here is killed."""

import os
import signal
import sys
from datetime import timedelta

import roundel_torch
import torch
import torch.distributed as dist

rank = int(sys.argv[2])
dist.init_process_group("roundel", f"file://{sys.argv[1]}", timedelta(seconds=60), 3, rank)
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    while True:
        dist.all_reduce(torch.ones(9))
except roundel_torch.RoundelError as error:
    if error.kind != "PeerLost":
        raise
    dist.shrink_group([error.culprit])
dist.all_reduce(total := torch.tensor(rank + 1))
assert (dist.get_world_size(), total.item()) == (2, 4)
dist.destroy_process_group()
