"""Reductions, those that Gloo has and NCCL lacks included."""

from dataclasses import dataclass
from functools import reduce as fold
from typing import Any

import roundel
import torch
from roundel._native import is_grouped
from torch import Tensor
from torch.distributed import ReduceOp

from . import _moves
from ._calls import TYPE_NAMES, Peers, readable, retyped, store, writable
from ._error import RoundelError
from ._types import UNANNOUNCED, announce, explained

BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
ON_BOOLS = {"SUM": "MAX", "MAX": "MAX", "BOR": "MAX", "PRODUCT": "MIN", "MIN": "MIN", "BAND": "MIN", "BXOR": "BXOR"}
OPS = {"PRODUCT": "prod", "PREMUL_SUM": "sum"}
SUM = ReduceOp.SUM
AT_ONCE = {ReduceOp.AVG: "avg", ReduceOp.MAX: "max", ReduceOp.MIN: "min"}
WIDENED = {torch.int16: torch.int32, torch.uint16: torch.uint32}
# Room for the longest description of a bitwise reduction.
DESCRIPTION_BYTES = 97


@dataclass(slots=True)
class Operator:
    name: str
    factor: float | Tensor | None = None

    @staticmethod
    def of(op: Any, tensor: Tensor) -> "Operator":
        """Reads a `ReduceOp`, and refuses one that means nothing for the tensor."""
        name, dtype = op.op.name, tensor.dtype
        if tensor.is_sparse:
            is_known = name == "SUM"
        elif dtype == torch.bool:
            is_known = name in ON_BOOLS
        elif dtype.is_complex:
            is_known = name in ("SUM", "AVG", "PREMUL_SUM")
        else:
            is_known = (dtype in TYPE_NAMES or dtype in WIDENED) and not (dtype.is_floating_point and name in BITWISE)
        if not is_known:
            raise ValueError(f"cannot use ReduceOp.{name} on a {'sparse ' * tensor.is_sparse}tensor of {dtype}")
        factor = op.__getstate__()[1] if name == "PREMUL_SUM" else None
        if factor is not None and not (dtype.is_floating_point or dtype.is_complex) and factor % 1 != 0:
            raise ValueError(f"the factor for a tensor of {dtype} must be a whole number, not {factor}")
        return Operator(name, factor)


def reduce(peers: Peers, operation: str, output: Tensor | None, input: Tensor, op: Operator, root: int = 0) -> None:
    """An all-reduce, a reduce-scatter, or a reduce, whose output only the root has. It may be the input."""
    sent = readable(input)
    if sent.dtype in WIDENED and op.name not in BITWISE:
        sent = sent.to(WIDENED[sent.dtype])
    received = None
    if output is input:
        received = sent
    elif output is not None:
        received = writable(output) if output.dtype == sent.dtype else sent.new_empty(output.shape)
    name = ON_BOOLS[op.name] if sent.dtype == torch.bool else op.name
    if name in BITWISE:
        where = f"reduce to rank {root}" if operation == "reduce" else operation
        _check_agreement(peers, f"{name} on {sent.nbytes} bytes", f"{sent.dtype} in {where}", sent.device)
        _reduce_bits(peers, operation, received, sent, name)
    else:
        dtype = torch.uint8 if sent.dtype == torch.bool else sent.dtype.to_real()
        factor = op.factor
        if isinstance(factor, Tensor):
            factor = factor.to(sent.device, dtype)
        elif factor is not None:
            factor = torch.full((), factor, dtype=dtype, device=sent.device)
        announce(peers, operation, input, root)
        result = None if received is None else retyped(received, dtype)
        peers.run(operation, retyped(sent, dtype), result, root, op=OPS.get(name, name), factor=factor)
    if output is not None and received is not None:
        store(output, received)


def _reduce_bits(peers: Peers, operation: str, output: Tensor | None, input: Tensor, name: str) -> None:
    """Each rank folds one share of everyone's bytes, so the traffic is that of a ring."""
    data, share_len = retyped(input, torch.uint8).view(-1), -(-input.nbytes // peers.size)
    whole = torch.nn.functional.pad(data, (0, share_len * peers.size - len(data)))
    shares = whole.new_empty(peers.size, share_len)
    _moves.single(peers, "all_to_all", shares, whole)
    result = fold(BITWISE[name], shares.unbind())
    if operation != "reduce_scatter":
        _moves.single(peers, "all_gather", whole, result)
        result = whole[: len(data)]
    if output is not None:
        store(retyped(output, torch.uint8), result)


def _check_agreement(peers: Peers, operator: str, details: str, device: torch.device) -> None:
    """The calls that carry a bitwise reduction show neither its operator, its type, its root nor its exact length."""
    description = f"{operator}|{details}".ljust(DESCRIPTION_BYTES)
    own = torch.tensor(list(description.encode()), dtype=torch.uint8, device=device)
    everyone = own.new_empty(peers.size, DESCRIPTION_BYTES)
    _moves.single(peers, "all_gather", everyone, own)
    told = [bytes(row).decode(errors="replace").rstrip().split("|") for row in everyone.tolist()]
    for rank, fields in enumerate(told):
        for first, theirs in zip(told[0], fields, strict=False):
            if first != theirs:
                raise RoundelError(f"ranks disagree: rank 0 has {first}, and rank {rank} has {theirs}", "Mismatch")


def all_reduce_at_once(comm: roundel.Communicator, tensor: Tensor, op: Any) -> bool:
    """Makes the call if the communicator takes the tensor as it is, and says whether it did."""
    # Reading and hashing an operator takes longer than a short call.
    name = "sum" if op == SUM else AT_ONCE.get(op.op)
    if name is None or not tensor.is_cpu or tensor.dtype not in UNANNOUNCED or is_grouped():
        return False
    try:
        comm.all_reduce(tensor, op=name)
    except roundel.ArgumentError:
        return False
    except roundel.Error as error:
        raise explained(RoundelError(str(error), error.kind, error.culprit), {}) from None
    return True


def all_reduce(peers: Peers, tensor: Tensor, op: Operator) -> None:
    if not tensor.is_sparse:
        reduce(peers, "all_reduce", tensor, tensor, op)
        return
    own = tensor.detach().coalesce()
    count = torch.tensor([own._nnz()], device=own.device)
    counts = count.new_empty(peers.size)
    _moves.single(peers, "all_gather", counts, count)
    indices = [own.indices().new_empty(own.sparse_dim(), count) for count in counts.tolist()]
    values = [own.values().new_empty(count, *own.values().shape[1:]) for count in counts.tolist()]
    _moves.all_gather(peers, indices, own.indices())
    _moves.all_gather(peers, values, own.values())
    total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True)
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.copy_(total.coalesce())
