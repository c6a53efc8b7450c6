"""Rank 0 leaves with calls that it never waited for, and rank 1 comes to them late."""

import sys
import time

import roundel_torch  # noqa: F401
import torch
import torch.distributed as dist

rank = int(sys.argv[2])
dist.init_process_group("roundel", f"file://{sys.argv[1]}", world_size=2, rank=rank)
group, message, total = dist.new_group(), torch.arange(1 << 22) * (rank == 0), torch.full((3,), rank + 1)
if rank == 0:
    dist.isend(message, 1, group)
    dist.destroy_process_group(group)
    dist.all_reduce(total, async_op=True)
else:
    time.sleep(6)
    dist.recv(message, 0, group)
    time.sleep(6)
    dist.all_reduce(total)
    assert message.equal(torch.arange(1 << 22)) and total.tolist() == [3] * 3
