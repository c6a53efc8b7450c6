"""Makes each call through Roundel and through Gloo, and compares."""

import threading
import time
from datetime import timedelta
from itertools import product

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import P2POp, ReduceOp

dist.init_process_group("roundel", timeout=timedelta(seconds=60))
gloo = dist.new_group(backend="gloo")
rank, size = dist.get_rank(), dist.get_world_size()
after, before = (rank + 1) % size, (rank - 1) % size
assert dist.get_backend() == "roundel" and dist.group.WORLD.name() == "roundel"

INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def data(*shape, dtype=torch.float32, of=rank, is_strided=False):
    """Small integers, which every order of reduction gives exactly."""
    values = torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=torch.Generator().manual_seed(of))
    values = values.to(dtype) * (1 + 2j) if dtype.is_complex else values.to(dtype)
    return values.repeat_interleave(2, -1)[..., ::2] if is_strided else values


def same(found, expected, case):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=False, msg=lambda why: f"{case}: {why}")


def finish(work):
    if work is not None:
        (work.get_future() if rank == 0 else work).wait()


def compare(call, *arguments, dtype=torch.float32, reference_type=None):
    """`call` gives the tensors that it has filled. Gloo gets dense ones, and for int16 a type that it has."""
    expected = call(lambda *shape, **more: data(*shape, dtype=reference_type or dtype, **more), *arguments, group=gloo)
    for is_strided, async_op in product([False, True], repeat=2):

        def make(*shape, is_strided=is_strided, **more):
            return data(*shape, dtype=dtype, is_strided=is_strided, **more)

        found = call(make, *arguments, async_op=async_op)
        same(found, [tensor.to(dtype) for tensor in expected], (call.__name__, dtype, arguments, is_strided))


def all_reduce(make, op, count=7, **how):
    finish(dist.all_reduce(tensor := make(5, count), op, **how))
    return [tensor]


def all_reduce_coalesced(make, async_op=False, **how):
    future = dist.all_reduce_coalesced(tensors := [make(3), make(2, 9)], async_op=async_op, **how)
    if async_op:
        future.wait()
    return tensors


def reduce(make, op, **how):
    finish(dist.reduce(tensor := make(5, 7), 1, op, **how))
    return [tensor] * (rank == 1)


def reduce_scatter_tensor(make, op, **how):
    finish(dist.reduce_scatter_tensor(output := make(2, 5), make(2 * size, 5), op, **how))
    return [output]


def reduce_scatter(make, **how):
    finish(dist.reduce_scatter(output := make(4), [make(4, of=rank + 7 * peer) for peer in range(size)], **how))
    return [output]


def broadcast(make, **how):
    finish(dist.broadcast(tensor := make(5, 7), 2, **how))
    return [tensor]


def all_gather(make, count, **how):
    finish(dist.all_gather(outputs := [make(count, of=99) for _ in range(size)], make(count), **how))
    return outputs


def all_gather_coalesced(make, async_op=False, **how):
    outputs = [[make(3, of=99), make(5, of=99)] for _ in range(size)]
    future = dist.all_gather_coalesced(outputs, [make(3), make(5)], async_op=async_op, **how)
    if async_op:
        future.wait()
    return sum(outputs, [])


def all_gather_into_tensor(make, **how):
    finish(dist.all_gather_into_tensor(output := make(2 * size, 3), make(2, 3), **how))
    return [output]


def gather(make, **how):
    outputs = [make(6, of=99) for _ in range(size)] if rank == 1 else None
    finish(dist.gather(make(6), outputs, 1, **how))
    return outputs or []


def scatter(make, **how):
    finish(
        dist.scatter(
            output := make(6, of=99), [make(6, of=peer) for peer in range(size)] if rank == 2 else None, 2, **how
        )
    )
    return [output]


def all_to_all_single(make, is_even, **how):
    sent, received = (None, None) if is_even else ([0, 1, 5], [[0, 1, 5][rank]] * size)
    output = make(6 if is_even else sum(received), 2)
    finish(dist.all_to_all_single(output, make(6, 2), received, sent, **how))
    return [output]


def all_to_all(make, **how):
    outputs = [make(4, of=99) for _ in range(size)]
    finish(dist.all_to_all(outputs, [make(4, of=rank + 7 * peer) for peer in range(size)], **how))
    return outputs


def reductions():
    pairs = [*product(INTEGERS + FLOATS, ARITHMETIC), *product(INTEGERS, BITWISE), (torch.complex64, ReduceOp.SUM)]
    for dtype, op in pairs:
        compare(all_reduce, op, dtype=dtype)
    for call, op in product([all_reduce, reduce, reduce_scatter_tensor], ARITHMETIC + BITWISE):
        compare(call, op, dtype=torch.int64)
        compare(call, op, dtype=torch.int16, reference_type=torch.int32)
        compare(call, op, dtype=torch.bool)
    compare(all_reduce, ReduceOp.SUM, 300_000)
    compare(all_reduce, ReduceOp.SUM, 0)
    compare(all_reduce_coalesced)
    compare(reduce_scatter)
    sparse = [data(4, 3).to_sparse(1) * (rank != 1) for _ in range(2)]
    dist.all_reduce(sparse[0])
    dist.all_reduce(sparse[1], group=gloo)
    same(sparse[0].to_dense(), sparse[1].to_dense(), "sparse")


def moves():
    calls = [(broadcast,), (all_gather, 5), (all_gather_into_tensor,), (gather,), (scatter,), (all_to_all,)]
    calls += [(all_to_all_single, True), (all_to_all_single, False), (all_gather_coalesced,)]
    for call in calls:
        compare(*call)
        compare(*call, dtype=torch.bool)
        compare(*call, dtype=torch.int16, reference_type=torch.int32)
    compare(all_gather, 300_000)


def beyond_gloo():
    total = sum(data(6, of=peer) for peer in range(size))
    dist.all_reduce(tensor := data(6, dtype=torch.int32) * size, ReduceOp.AVG)
    same(tensor, total.int(), "average")
    dist.all_reduce(tensor := data(6, dtype=torch.float64) * (rank == 1), dist._make_nccl_premul_sum(0.1))
    same(tensor, data(6, dtype=torch.float64, of=1) * 0.1, "scaled sum")
    dist.all_gather(outputs := [torch.empty(peer) for peer in range(size)], data(rank))
    same(outputs, [data(peer, of=peer) for peer in range(size)], "uneven all-gather")
    dist.reduce_scatter(tensor := torch.empty(rank + 1), list(data(6).split([1, 2, 3])))
    same(tensor, total.split([1, 2, 3])[rank], "uneven reduce-scatter")
    dist.gather_single(data(6), whole := torch.empty(size, 6) if rank == 1 else None, 1)
    same(whole, torch.stack([data(6, of=peer) for peer in range(size)]) if rank == 1 else None, "gather_single")
    whole = data(size, 4)
    dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
    same(whole, torch.stack([data(size, 4, of=peer)[peer] for peer in range(size)]), "in place")
    dist.group.WORLD.allreduce(tensor := data(6)).wait()
    dist.group.WORLD.allreduce(tensor, ReduceOp.MAX).wait()
    dist.group.WORLD.broadcast(tensor, 1).wait()
    same(tensor, total, "bare tensors")
    first = dist.all_reduce(tensor := data(6), async_op=True).get_future()
    first.then(lambda _: dist.all_reduce(tensor, async_op=True).get_future().wait()).wait()
    same(tensor, total * size, "a call from a callback")
    with torch.inference_mode():
        dist.all_reduce(tensor := data(6, is_strided=True), async_op=True).wait()
    same(tensor, total, "inference tensor")
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in (tensors := [data(6), data(6)]):
            dist.all_reduce(tensor)
    manager.wait()
    same(tensors, [total] * 2, "coalescing")


def messages(group):
    large, early, late, any_sender = torch.empty(1 << 21), torch.empty(3), torch.empty(3), torch.empty(1)
    works = [dist.irecv(large, before, group), dist.isend(data(1 << 21), after, group)]
    works += [dist.isend(data(3, of=rank + tag), after, group, tag) for tag in (10, 20)]
    dist.recv(early, before, group, 20)
    dist.recv(late, before, group, 10)
    # A collective must not wait behind a receive.
    works.append(dist.irecv(last := torch.empty(2), before, group, 30))
    dist.barrier(group)
    dist.send(data(2), after, group, 30)
    works += dist.batch_isend_irecv(
        [P2POp(dist.irecv, batched := torch.empty(9), after, group), P2POp(dist.isend, data(9), before, group)]
    )
    for work in works:
        work.wait()
    senders = {}
    for _ in range(size - 1 if rank == 0 else 0):
        sender = dist.recv(any_sender, group=group, tag=40)
        senders[sender] = any_sender.item()
    if rank != 0:
        dist.send(torch.tensor([10.0 * rank]), 0, group, 40)
    dist.monitored_barrier(group)
    return [large, early, late, last, batched, senders]


def objects(group):
    dist.all_gather_object(gathered := [None] * size, {"rank": "x" * rank}, group)
    dist.broadcast_object_list(told := [rank, str(rank)], 1, group)
    dist.scatter_object_list(own := [None], ["a", "bb", "ccc"] if rank == 0 else None, 0, group)
    dist.gather_object(rank, at_root := [None] * size if rank == 2 else None, 2, group)
    if rank == 0:
        dist.send_object_list(["hello"], 1, group)
    if rank == 1:
        dist.recv_object_list(letter := [None], 0, group)
        told += letter
    return gathered, told, own, at_root


def functional_calls(group):
    results = [
        functional.all_reduce(data(6), "sum", group),
        functional.all_gather_tensor(data(6), 0, group),
        functional.reduce_scatter_tensor(data(6), "sum", 0, group),
        functional.all_to_all_single(data(6), None, None, group),
        functional.broadcast(data(6), 1, group),
    ]
    return [result + 0 for result in results]


def subgroups():
    outer, alone = dist.new_group([0, 2]), dist.new_subgroups(1)[0]
    dist.all_reduce(tensor := data(6), group=alone)
    if rank != 1:
        dist.all_reduce(tensor, group=outer)
        dist.destroy_process_group(outer)
    same(tensor, data(6) if rank == 1 else data(6, of=0) + data(6, of=2), "subgroups")


def waiting_frees_the_interpreter_and_keeps_the_order():
    first = data(6)
    if rank == 0:
        work = dist.all_reduce(first, async_op=True)
        assert not work.is_completed()
        ticker = threading.Timer(0.2, lambda: dist.send(data(1), 1))
        ticker.start()
        dist.all_reduce(first)
        assert work.is_completed() and work.result()[0] is first
        ticker.join()
        # This one runs on the caller's thread, and ends only if the timer's can run meanwhile.
        threading.Timer(0.2, lambda: dist.send(data(1), 1)).start()
        dist.barrier()
    else:
        for call in (lambda: [dist.all_reduce(first) for _ in range(2)], dist.barrier):
            if rank == 1:
                dist.recv(data(1), 0)
            call()
    same(first, size * sum(data(6, of=peer) for peer in range(size)), "order")


reductions()
moves()
beyond_gloo()
same(messages(None), messages(gloo), "messages")
assert objects(None) == objects(gloo)
same(functional_calls(dist.group.WORLD), functional_calls(gloo), "functional")
subgroups()
waiting_frees_the_interpreter_and_keeps_the_order()
if rank == 0:
    dist.isend(data(1 << 21), 1)
if rank == 1:
    time.sleep(0.2)
    dist.recv(last := torch.empty(1 << 21), 0)
    same(last, data(1 << 21, of=0), "a send before destroying")
dist.destroy_process_group()

# The launcher's store still holds the first group's keys.
time.sleep(0.3 * (rank == 0))
dist.init_process_group("roundel")
dist.new_group([0, 1])
dist.barrier()
