"""The backend on CUDA tensors, for three ranks under torchrun. With `--stand-in` it runs on the emulator."""

import os
import sys
import time
import weakref
from contextlib import contextmanager
from datetime import timedelta

import roundel_torch
import torch
import torch.distributed as dist

COUNT = 1001
IS_REAL = "--stand-in" not in sys.argv
if IS_REAL:
    DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)

    def full(count, value):
        return torch.full((count,), float(value), device=DEVICE)

    def values(tensor):
        return set(tensor.tolist())

    @contextmanager
    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            yield graph.replay
else:
    from stand_in import DEVICE, capture, full, values

dist.init_process_group("roundel", timeout=timedelta(seconds=60))
rank, store = dist.get_rank(), dist.group.WORLD.get_group_store()
after, before = (rank + 1) % 3, (rank - 1) % 3


def own():
    return full(COUNT, rank + 1)


def a_lone_send_needs_only_its_two_ranks():
    if rank > 0:
        tensor = own()
        dist.send(tensor, 1) if rank == 2 else dist.recv(tensor, 2)
        assert values(tensor) == {3}
    dist.barrier()


def a_call_is_ordered_with_the_current_stream():
    dist.all_reduce(tensor := own())
    dist.all_gather_single(whole := full(3 * COUNT, 0), own())
    assert (values(tensor), values(whole)) == ({6}, {1, 2, 3})
    roundel_torch.communicator(device=DEVICE).all_reduce(tensor)
    assert values(tensor) == {18}


def an_asynchronous_call_overlaps_and_keeps_its_tensors():
    input, output, other = full(3 * COUNT, rank + 1), own(), own()
    dist.reduce_scatter_single(output, input)
    assert values(output) == {6}
    if rank != 0:
        store.wait(["overlapped"])
    work = dist.reduce_scatter_single(output, input, dist.ReduceOp.MAX, async_op=True)
    reference = weakref.ref(input)
    del input
    if rank == 0:
        time.sleep(0.2)
        assert values(other) == {1} and not work.is_completed() and reference() is not None
        store.set("overlapped", "")
    work.wait()
    assert values(output) == {3} and work.is_completed()


def pass_round(sent, received):
    batch = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
    [work] = dist.batch_isend_irecv(batch)
    work.wait()


def a_batch_passes_round_a_ring():
    pass_round(own(), received := own())
    assert values(received) == {before + 1}


def a_graph_holds_calls_and_sends():
    tensor, received, lone = own(), own(), own()
    dist.barrier()
    with capture() as replay:
        pass_round(tensor, received)
        dist.all_reduce(tensor, async_op=True).wait()
        if rank > 0:
            dist.send(tensor, 1) if rank == 2 else dist.recv(lone, 2)
    replay()
    replay()
    assert (values(tensor), values(received), values(lone)) == ({18}, {6}, {18 if rank == 1 else rank + 1})


def an_eager_group_and_its_split_carry_every_send():
    group = dist.new_group(device_id=DEVICE)
    part = group.split_group([2, 0])
    assert (part is None) == (rank == 1)
    if part is not None:
        (part.recv if rank == 0 else part.send)([tensor := own()], 1 - part.rank(), 0).wait()
        assert values(tensor) == {3} and part.bound_device_id == DEVICE
        assert roundel_torch.communicator(part, DEVICE).last_plan is not None
        part.shutdown()


def a_receive_from_any_rank_needs_a_tag():
    try:
        dist.irecv(own())
    except ValueError as error:
        assert "a tag other than 0" in str(error)
    else:
        raise AssertionError("it would never meet a send")


def pytorchs_kernels_work_beside_ours():
    strided = full(2 * COUNT, rank + 1)[::2]
    assert values(dist.all_reduce(strided, async_op=True).get_future().wait()[0] + 1) == {7}
    residual = full(COUNT, 2)
    assert values(roundel_torch.all_reduce_add_rms_norm(own(), residual, full(COUNT, 5), 0.0)) == {5}
    assert values(residual) == {8}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(COUNT, 1, bias=False, device=DEVICE))
    model(own() * 3).sum().backward()
    torch.testing.assert_close(model.module.weight.grad[0], full(COUNT, 6))


for case in [
    a_lone_send_needs_only_its_two_ranks,
    a_call_is_ordered_with_the_current_stream,
    an_asynchronous_call_overlaps_and_keeps_its_tensors,
    a_batch_passes_round_a_ring,
    a_graph_holds_calls_and_sends,
    an_eager_group_and_its_split_carry_every_send,
    a_receive_from_any_rank_needs_a_tag,
    *[pytorchs_kernels_work_beside_ours] * IS_REAL,
]:
    if rank == 0:
        print(case.__name__, flush=True)
    case()
dist.destroy_process_group()
