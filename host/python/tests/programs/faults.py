"""Each fault in a process group of its own. Rank 2 ends by killing itself."""

import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from roundel_torch import RoundelError
from torch.nn.parallel import DistributedDataParallel

rank = int(sys.argv[2])
dist.init_process_group("roundel", f"file://{sys.argv[1]}", timedelta(seconds=60), 3, rank)


def wrong_arguments_lose_nothing(group):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for words, call in [
        ("BAND on a tensor of torch.float32", lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, group)),
        ("must have 6", lambda: dist.all_gather_into_tensor(torch.ones(5), torch.ones(2), group)),
        ("cannot be split", lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4), group=group)),
        ("not meta", lambda: dist.all_reduce(torch.ones(1, device="meta"), group=group)),
        ("no memory of its own", lambda: dist.all_reduce(freed, group=group)),
        ("peer 3", lambda: group.send([torch.ones(1)], 3, 0)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor.item() == 3


def different_counts(group):
    work = dist.all_reduce(torch.ones(8 + (rank == 2)), group=group, async_op=True)
    with pytest.raises(RoundelError, match="has 8, and rank 2 has 9"):
        work.wait()
    with pytest.raises(RuntimeError, match="has 8, and rank 2 has 9"):
        work.get_future().wait()


def different_bitwise_operators(group):
    with pytest.raises(RoundelError, match="rank 0 has BAND on 8 bytes, and rank 1 has BOR"):
        dist.all_reduce(torch.tensor([1]), dist.ReduceOp.BOR if rank == 1 else dist.ReduceOp.BAND, group)


def a_message_of_another_length(group):
    if rank == 0:
        dist.send(torch.ones(2), 1, group)
    if rank == 1:
        with pytest.raises(RoundelError, match="rank 0 sent 8 bytes with tag 0, but rank 1 receives 12"):
            dist.recv(torch.ones(3), 0, group)


def a_rank_that_never_calls(group):
    group.set_timeout(timedelta(seconds=1))
    if rank == 1:
        return
    with pytest.raises(RoundelError, match="rank 1 has not made the call") as raised:
        dist.barrier(group)
    assert (raised.value.kind, raised.value.culprit) == ("Timeout", 1)
    if rank == 0:
        with pytest.raises(RoundelError, match="receive from any rank has not ended"):
            dist.recv(torch.ones(1), group=group)
        with pytest.raises(RoundelError, match="rank 0 aborted"):
            dist.recv(torch.ones(1), group=group)


def a_monitored_barrier_names_the_late(group):
    if rank == 0:
        with pytest.raises(RoundelError, match="rank 1, rank 2 did not reach"):
            dist.monitored_barrier(group, timedelta(seconds=0.3))


def an_abort_ends_what_waits(group):
    if rank != 0:
        work = dist.irecv(torch.ones(1), 0, group) if rank == 1 else dist.barrier(group, async_op=True)
        with pytest.raises(RoundelError, match="has not ended after"):
            work.wait(timedelta(seconds=0.1))
    dist.barrier()
    if rank == 0:
        group.abort()
    else:
        with pytest.raises(RoundelError, match="rank 0 aborted"):
            work.wait()


for case in [
    wrong_arguments_lose_nothing,
    different_counts,
    different_bitwise_operators,
    a_message_of_another_length,
    a_rank_that_never_calls,
    a_monitored_barrier_names_the_late,
    an_abort_ends_what_waits,
]:
    group = dist.new_group()
    case(group)
    dist.barrier()
    dist.destroy_process_group(group)

model = DistributedDataParallel(torch.nn.Linear(4, 4))
loss = model(torch.ones(4)).sum()
if rank == 2:
    # Once the others have all that they need of it.
    for peer in (0, 1):
        dist.recv(torch.ones(1), peer)
    os.kill(os.getpid(), signal.SIGKILL)
dist.send(torch.ones(1), 2)
with pytest.raises(RuntimeError, match="rank 2 has exited"):
    loss.backward()
with pytest.raises(RoundelError, match="rank 2 has exited"):
    dist.recv(torch.ones(1))
# Neither may abort or leave while the other has yet to find its own error.
store = dist.FileStore(f"{sys.argv[1]}.end")
store.set(str(rank), "")
store.wait([str(1 - rank)])
