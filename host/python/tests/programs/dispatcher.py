"""What PyTorch builds on its dispatcher sees Roundel's calls, and their works lose nothing by it."""

import gc
import time
import weakref
from datetime import timedelta

import roundel_torch  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

dist.init_process_group("roundel", timeout=timedelta(seconds=60))
rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD


def data(count=size, of=rank):
    return torch.arange(float(count)) + 10 * of + 1


TOTAL = sum(data(of=peer) for peer in range(size))


def the_groups_overloads_take_bare_tensors():
    parts = [torch.full((size,), -1.0) for _ in range(size)]
    world.allgather(parts, data()).wait()
    assert torch.stack(parts).equal(torch.stack([data(of=peer) for peer in range(size)])), parts
    world.scatter(own := torch.full((size,), -1.0), parts[::-1] * (rank == 1), 1).wait()
    assert own.equal(data(of=size - 1 - rank)), own


def wait_tensor_waits_for_an_eager_call():
    with functional.allow_inflight_collective_as_graph_input_ctx():
        time.sleep(0.3 * rank)
        dist.all_reduce(tensor := data(), async_op=True)
        assert functional.wait_tensor(tensor).equal(TOTAL)


def a_work_that_was_awaited_is_let_go():
    with functional.allow_inflight_collective_as_graph_input_ctx():
        work = dist.all_reduce(data(), async_op=True)
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        work.wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 0
    dist.all_reduce(tensor := data())
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None


def a_destroyed_group_is_freed():
    dist.all_reduce(data(), group=(group := dist.new_group()))
    reference = weakref.ref(group)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert reference() is None


def a_dispatch_mode_sees_each_call_once():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "c10d":
                seen.append(operator.overloadpacket.__name__)
            return operator(*arguments, **keywords or {})

    with Recorder():
        dist.all_reduce(tensor := data())
        dist.broadcast(data(), 0)
        dist.all_to_all_single(data(), data())
        dist.barrier()
        (dist.recv if rank else dist.send)(data(), 1 - rank)
    assert seen == ["allreduce_", "broadcast_", "alltoall_base_", "barrier", "recv_" if rank else "send"], seen
    assert tensor.equal(TOTAL)


def a_trace_keeps_its_collective():
    def reduced(tensor):
        dist.all_reduce(tensor := tensor.clone())
        return tensor

    graph = make_fx(reduced)(torch.zeros(size))
    assert "allreduce_" in graph.code or "all_reduce" in graph.code, graph.code


def the_profiler_sees_a_collective():
    with torch.profiler.profile() as profile:
        dist.all_reduce(data())
    assert [event.name for event in profile.events()].count("c10d::allreduce_") == 1


def compiled_ddp_averages_gradients():
    model = torch.nn.Linear(size, 1, bias=False)
    compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    for step in range(1, 4):
        model.zero_grad()
        compiled(data() * step).sum().backward()
        assert model.weight.grad.flatten().equal(TOTAL * step / size)


def compiled_code_makes_calls():
    def whole(tensor):
        dist.all_reduce(tensor := tensor * 2)
        return tensor + 1

    def broken(tensor):
        dist.all_reduce(tensor := tensor * 2, async_op=True).wait()
        dist.barrier()
        return tensor + 1

    assert torch.compile(whole, backend="aot_eager", fullgraph=True)(data()).equal(2 * TOTAL + 1)
    assert torch.compile(broken, backend="aot_eager")(data()).equal(2 * TOTAL + 1)


def each_work_can_be_polled():
    for call in [
        lambda: dist.all_reduce(data(), async_op=True),
        lambda: dist.all_gather_single(data(size * size), data(), async_op=True),
        lambda: dist.reduce_scatter_single(data(1), data(), async_op=True),
        lambda: dist.all_to_all_single(data(), data(), async_op=True),
        lambda: dist.barrier(async_op=True),
        lambda: dist.irecv(data()) if rank else dist.isend(data(), 1),
        lambda: world._allgather_base(data(size * size), data()),
        lambda: world._reduce_scatter_base(data(1), data()),
        lambda: world.alltoall_base(data(), data(), [], []),
        lambda: world.allgather_into_tensor_coalesced([data(size * size)], [data()]),
        lambda: world.reduce_scatter_tensor_coalesced([data(1)], [data()]),
    ]:
        work = call()
        work.wait()
        assert work.is_completed(), call.__code__.co_firstlineno


def the_backend_says_what_it_lacks():
    backend = world._get_backend(torch.device("cpu"))
    features = [name for name in dir(backend) if name.startswith("supports_") and name != "supports_tensor_alloc"]
    assert [name for name in features if getattr(backend, name)] == ["supports_shrinking", "supports_splitting"]
    assert not world.supports_window and not world.supports_reconfigure
    assert (backend.name(), backend.options._timeout) == ("roundel", timedelta(seconds=60))


def lazily_negated_and_conjugated_outputs_are_written():
    dist.all_reduce(negated := torch.complex(data(), -data()).conj().imag)
    assert negated.is_neg() and negated.equal(TOTAL), negated
    dist.reduce(conjugated := torch.complex(data(), data()).conj(), 0)
    assert rank != 0 or conjugated.equal(torch.complex(TOTAL, -TOTAL)), conjugated
    parts = [torch.complex(data(), data(of=peer)).conj().imag for peer in range(size)]
    dist.scatter(own := torch.empty(size), parts if rank == 0 else None, 0)
    assert own.equal(-data()), own
    dist.all_gather(parts, negated)
    assert all(part.equal(TOTAL) for part in parts), parts


failed = []
for case in [
    the_groups_overloads_take_bare_tensors,
    wait_tensor_waits_for_an_eager_call,
    a_work_that_was_awaited_is_let_go,
    a_destroyed_group_is_freed,
    a_dispatch_mode_sees_each_call_once,
    a_trace_keeps_its_collective,
    the_profiler_sees_a_collective,
    each_work_can_be_polled,
    the_backend_says_what_it_lacks,
    lazily_negated_and_conjugated_outputs_are_written,
    compiled_code_makes_calls,
    compiled_ddp_averages_gradients,
]:
    try:
        case()
    except Exception as error:
        failed.append(f"{case.__name__}: {error!r}")
assert not failed, "\n".join(failed)
dist.destroy_process_group()
