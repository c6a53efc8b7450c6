"""Groups of other kinds than the default, and what a group offers beside its calls. It takes three ranks."""

import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import roundel
import roundel_torch
import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)
dist.init_process_group("roundel", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.group.WORLD
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def own():
    return torch.full((4,), rank + 1.0)


def is_whole(group, total):
    """It sums, its works can be polled, and a receive knows its sender."""
    work = group.allreduce([tensor := own()])
    work.wait()
    assert work.is_completed() and tensor.eq(total).all()
    if group.size() > 1 and group.rank() < 2:
        work = group.send([own()], 0, 0) if group.rank() else group.recv_anysource([own()], 0)
        work.wait()
        assert group.rank() or work._source_rank() == 1


def a_group_takes_options():
    group = dist.new_group(pg_options={"summation": "wide"})
    dist.all_reduce(tensor := torch.tensor([256.0 if rank == 0 else 1.0], dtype=torch.bfloat16), group=group)
    assert tensor.item() == 258 and roundel_torch.communicator(group).last_plan.algorithm == "wide"
    for options, words in [({"sumation": "wide"}, "sumation"), ({"timeout": 1}, "timeout"), ("wide", "a dict")]:
        with pytest.raises(TypeError, match=words):
            dist.new_group(pg_options=options)


def it_pairs_with_another_backend():
    for config in ["cpu:roundel,cuda:gloo", "cuda:gloo,cpu:roundel", "cpu:gloo,cuda:roundel", "cuda:roundel,cpu:gloo"]:
        group = dist.new_group(backend=config)
        part = group.split_group([0, 1]) if rank < 2 else group.split_group([2])
        for each in (group, part):
            assert all(f"{device}:{each._get_backend(device).name()}" in config for device in (CPU, CUDA))
        is_whole(group, 6)
        is_whole(part, 3)
        dist.barrier(group)
        # Gloo has no such call, and the group must leave it to say so.
        with pytest.raises(RuntimeError, match="gloo does not support") if "cpu:gloo" in config else nullcontext():
            dist.gather_single(own(), whole := torch.zeros(12), 0, group=group)
            assert whole.sum() == (24 if rank == 0 else 0)


def it_splits():
    part = world.split_group([2, 0])
    assert (part is None) == (rank == 1)
    if part is not None:
        assert part.rank() == (rank == 0)
        is_whole(part, 4)


def calls_are_numbered():
    first = world._get_sequence_number_for_group()
    dist.all_reduce(own())
    assert dist.barrier(async_op=True)._get_sequence_number() == world._get_sequence_number_for_group() == first + 2
    dist.barrier()


def the_profiler_sees_how_long_a_call_takes():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.barrier()
        time.sleep(0.5 * (rank == 1))
        dist.all_reduce(own(), async_op=True).wait()
        dist.all_reduce(own())
    first, second = (event for event in profile.events() if event.name == "roundel:all_reduce")
    assert rank == 1 or first.time_range.elapsed_us() > 100_000
    assert second.is_async and second.input_shapes == [[4]]


def the_communicator_keeps_its_place_among_the_groups_calls():
    tensor = own()
    time.sleep(0.2 * rank)
    for _ in range(3):
        dist.all_reduce(tensor, async_op=True)
    roundel_torch.communicator().all_reduce(tensor, op="max", output=(largest := own()))
    assert largest.eq(54).all()


def the_communicator_takes_tensors_of_any_kind():
    comm = roundel_torch.communicator()
    with torch.inference_mode():
        inferred = own()
    for tensor in (inferred, torch.nn.Parameter(own()), own().bfloat16(), own().to(torch.float8_e4m3fn)):
        comm.all_reduce(tensor)
        assert tensor.float().eq(6).all()
    freed = own()[2:]
    freed.untyped_storage().resize_(0)
    for tensor in (freed, torch._neg_view(own()), own()[::2], own().to_sparse(), own().to("meta")):
        with pytest.raises(roundel.ArgumentError):
            comm.all_reduce(tensor)
    with pytest.raises(ValueError, match="no memory of its own"):
        dist.all_reduce(freed)


def the_fused_calls_can_be_compiled():
    partials, residual, weight, bias = (
        torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[0]))
        for shape in [(3, 5, 64), (5, 64), (64,), (64,)]
    )
    total = partials.sum(0) + residual

    def layers(partial, first, second):
        rms = roundel_torch.all_reduce_add_rms_norm(partial, first, weight, 1e-5)
        return rms + 1, roundel_torch.all_reduce_add_layer_norm(partial, second, weight, bias, 1e-5)

    norms = torch.nn.functional
    expected = [
        norms.rms_norm(total, [64], weight, 1e-5) + 1,
        norms.layer_norm(total, [64], weight, bias),
        total,
        total,
    ]
    for run in (layers, torch.compile(layers, backend="aot_eager", fullgraph=True)):
        residuals = [residual.clone(), residual.t().contiguous().t()]
        torch.testing.assert_close([*run(partials[rank], *residuals), *residuals], expected)


def layer_norm_needs_no_bias():
    normed = roundel_torch.all_reduce_add_layer_norm(torch.arange(4.0), torch.zeros(4), torch.ones(4), None, 1e-5)
    torch.testing.assert_close(normed, torch.nn.functional.layer_norm(3 * torch.arange(4.0), [4]))


def an_input_may_lie_anywhere_in_its_output():
    for count in (4, 1 << 18):
        parts = [torch.full((count,), rank + 1.0) for _ in range(3)]
        dist.all_gather(parts, parts[0])
        assert [part.unique().item() for part in parts] == [1, 2, 3]
    dist.all_gather_single(whole := torch.full((3,), rank + 1.0), whole[:1])
    assert whole.tolist() == [1, 2, 3]
    dist.reduce_scatter_single(whole[:1], whole)
    assert whole[0] == 3 * (rank + 1)


def unaligned_and_sparse_inference_tensors_are_reduced():
    dist.all_reduce(unaligned := torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).copy_(own()))
    with torch.inference_mode():
        dist.all_reduce(sparse := own().to_sparse(), async_op=True).wait()
    assert unaligned.eq(6).all() and sparse.to_dense().eq(6).all()


def wrong_arguments_are_value_errors():
    with pytest.raises(ValueError, match="within `roundel.Group`"), roundel.Group():
        dist.all_reduce(own())
    with pytest.raises(ValueError, match="whole number"):
        dist.all_reduce(own().int(), dist._make_nccl_premul_sum(0.5))
    with pytest.raises(ValueError, match="weight"):
        roundel_torch.all_reduce_add_rms_norm(own(), own(), own().double(), 1e-5)
    is_whole(world, 6)


def a_timeout_says_so():
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(roundel_torch.RoundelError, match="timed out"):
            group.allreduce([own()], dist.ReduceOp.SUM, timedelta(seconds=0.5)).wait()
    dist.barrier()


def the_timeout_of_a_transfer_runs_from_its_wait():
    group, (received, sent) = dist.new_group(), torch.full((2, 1 << 20), float(rank))
    group.set_timeout(timedelta(seconds=1))
    # Rank 0 comes late to both, and the send is longer than a connection holds.
    works = [dist.irecv(received, 0, group), dist.isend(sent, 0, group)] if rank == 1 else []
    time.sleep(2.5)
    dist.barrier()
    if rank == 0:
        works = [dist.isend(sent, 1, group), dist.irecv(received, 1, group)]
    assert all(work.wait() for work in works)
    assert rank == 2 or received.eq(1 - rank).all()


def it_shrinks():
    if rank != 1:
        smaller = dist.shrink_group([1])
        assert smaller is dist.group.WORLD and (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
        is_whole(smaller, 4)
        dist.barrier()


for case in [
    a_group_takes_options,
    it_pairs_with_another_backend,
    it_splits,
    calls_are_numbered,
    the_profiler_sees_how_long_a_call_takes,
    the_communicator_keeps_its_place_among_the_groups_calls,
    the_communicator_takes_tensors_of_any_kind,
    the_fused_calls_can_be_compiled,
    layer_norm_needs_no_bias,
    an_input_may_lie_anywhere_in_its_output,
    unaligned_and_sparse_inference_tensors_are_reduced,
    wrong_arguments_are_value_errors,
    a_timeout_says_so,
    the_timeout_of_a_transfer_runs_from_its_wait,
    it_shrinks,
]:
    case()
dist.destroy_process_group()
