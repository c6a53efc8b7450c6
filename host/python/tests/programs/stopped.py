"""Rank 0 waits for rank 1 in each way, and both are stopped meanwhile for longer than the timeout.

Rank 1 prints a line when rank 0 is waiting, and goes on when it reads one.
"""

import sys
import time
from datetime import timedelta

import roundel_torch  # noqa: F401
import torch
import torch.distributed as dist

rank, timeout = int(sys.argv[2]), timedelta(seconds=2)
dist.init_process_group("roundel", f"file://{sys.argv[1]}", timedelta(seconds=60), 2, rank)


def be_late():
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        print("waiting", flush=True)
        sys.stdin.readline()
        time.sleep(0.2)


def start_up():
    # Rank 0 of the first group waits for a request, and rank 1 of the second for a response.
    for ranks in ([0, 1], [1, 0]):
        be_late()
        dist.all_reduce(tensor := torch.ones(1), group=dist.new_group(ranks, timeout, sort_ranks=False))
        assert tensor.item() == 2


def a_wait_with_a_timeout():
    be_late()
    dist.all_reduce(tensor := torch.ones(1), async_op=True).wait(timeout)
    assert tensor.item() == 2


def a_monitored_barrier():
    be_late()
    dist.monitored_barrier(timeout=timeout)


def a_receive(sender):
    group, tensor = dist.new_group(timeout=timeout), torch.full((1,), float(rank))
    be_late()
    if rank == 0:
        dist.recv(tensor, sender, group)
    else:
        dist.send(tensor, 0, group)
    assert tensor.item() == 1


def a_collective():
    group = dist.new_group(timeout=timeout)
    be_late()
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor.item() == 2


if sys.argv[3] == "python":
    start_up()
    a_wait_with_a_timeout()
    a_monitored_barrier()
else:
    a_receive(1)
    a_receive(None)
    a_collective()
dist.destroy_process_group()
