"""Two ranks give as many bytes of different types. One that receives them must fail, and both types must be named."""

from datetime import timedelta

import torch
import torch.distributed as dist
from roundel_torch import RoundelError
from torch.distributed import ReduceOp

dist.init_process_group("roundel", timeout=timedelta(seconds=60))
rank = dist.get_rank()


def send(make, group):
    (dist.recv if rank else dist.send)(make(), 1 - rank, group)


def early_send(make, group):
    if rank == 0:
        dist.send(make(), 1, group, tag=1)
        dist.send(torch.ones(1), 1, group, tag=2)
    else:
        dist.recv(torch.ones(1), 0, group, tag=2)
        dist.recv(make(), None, group, tag=1)


def broadcast(make, group):
    dist.broadcast(make(), 0, group)


def all_gather(make, group):
    dist.all_gather([make(), make()], make(), group)


def uneven_all_gather(make, group):
    dist.all_gather([make(), make(2)], make(rank + 1), group)


def gather(make, group):
    dist.gather(make(), [make(), make()] if rank == 1 else None, 1, group)


def scatter(make, group):
    dist.scatter(make(), [make(), make()] if rank == 0 else None, 0, group)


def all_to_all(make, group):
    dist.all_to_all_single(make(2), make(2), group=group)


def all_reduce(make, group):
    dist.all_reduce(make(), ReduceOp.MAX, group)


def reduce(make, group):
    dist.reduce(make(), 1, group=group)


def reduce_scatter(make, group):
    dist.reduce_scatter_single(make(), make(2), group=group)


def bitwise(make, group):
    dist.all_reduce(make(), ReduceOp.BXOR, group)


MOVES = [send, early_send, broadcast, all_gather, uneven_all_gather, gather, scatter, all_to_all]
cases = [
    *((call, torch.int32, torch.float32) for call in MOVES),
    *((call, torch.bool, torch.uint8) for call in [*MOVES, all_reduce, bitwise]),
    *((call, torch.uint8, torch.int16) for call in MOVES),
    *((call, torch.int16, torch.uint16) for call in MOVES),
    *((call, torch.int16, torch.int32) for call in [all_reduce, reduce, reduce_scatter]),
    *((call, torch.float32, torch.complex64) for call in [reduce, reduce_scatter]),
    (broadcast, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    (all_reduce, torch.uint16, torch.uint32),
    (bitwise, torch.int32, torch.int64),
]
failed = []
for call, *types in cases:

    def make(blocks=1, dtype=types[rank], call=call):
        # A reduction of 16-bit integers travels in 32 bits.
        width = 4 if dtype in (torch.int16, torch.uint16) and call not in MOVES else dtype.itemsize
        return torch.zeros(16 * blocks // width, dtype=dtype)

    group, message = dist.new_group(), "no error"
    try:
        call(make, group)
    except RoundelError as error:
        message = f"{error.kind}: {error}"
    names = [str(dtype) for dtype in types]
    # Where both types are Roundel's own, a collective's error has Roundel's names.
    if types == [torch.int32, torch.float32] and call not in (send, early_send):
        names = ["int32", "float"]
    if rank == 1 and not (message.startswith("Mismatch") and all(name in message for name in names)):
        failed.append(f"{call.__name__} of {types}: {message}")
    dist.barrier()
    dist.destroy_process_group(group)
assert not failed, "\n".join(failed)
dist.destroy_process_group()
