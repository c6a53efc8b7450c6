"""Trains a small model with DDP and with FSDP. Two ranks add in only one order, so the losses are Gloo's exactly."""

import roundel_torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def ddp(model, group):
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01, find_unused_parameters=True)


def fsdp(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def losses(wrap, group):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True) for _ in range(2)]
    model = wrap(nn.Sequential(nn.Embedding(51, 32), *layers, nn.Linear(32, 51)), group)
    optimizer, found = torch.optim.Adam(model.parameters(), 0.01), []
    torch.manual_seed(dist.get_rank())
    for _ in range(12):
        tokens = torch.randint(50, (8, 16))
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() + 1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


dist.init_process_group("roundel")
gloo = dist.new_group(backend="gloo")
for wrap in (ddp, fsdp):
    ours, theirs = losses(wrap, dist.group.WORLD), losses(wrap, gloo)
    assert ours == theirs and ours[-1] < ours[0] / 2, (wrap, ours, theirs)
dist.destroy_process_group()
