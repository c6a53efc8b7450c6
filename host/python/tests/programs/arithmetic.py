"""Arithmetic that training relies on, on 3 ranks. The argument names the case."""

import sys

import roundel_torch  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group("roundel")
rank, size = dist.get_rank(), dist.get_world_size()


def average():
    for dtype in (torch.bfloat16, torch.float16):
        expected = torch.arange(1, 200).to(dtype)
        dist.all_reduce(found := expected.clone(), dist.ReduceOp.AVG)
        assert found.equal(expected), (dtype, found - expected)
    inputs = torch.tensor([100.0, 7.0, 0.375, 250.0])
    model = torch.nn.Linear(len(inputs), size, bias=False)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)), mp_policy=policy)
    model(inputs[None]).sum().backward()
    assert model.weight.grad.full_tensor().equal(inputs.expand(size, -1))


def reproducible_reduce():
    """Each order of these sums gives other bits, and every root must get those of the all-reduce."""
    own = torch.tensor([1e8, 1.0, -1e8]).roll(rank).repeat(100)
    dist.all_reduce(expected := own.clone())
    assert expected.unique().tolist() == [0, 1], expected
    for root in range(size):
        dist.reduce(found := own.clone(), root)
        assert found.equal(expected if rank == root else own), (root, found)


{"average": average, "reproducible_reduce": reproducible_reduce}[sys.argv[1]]()
dist.destroy_process_group()
