"""The fused calls, as operators that `torch.compile` can trace."""

import roundel
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.distributed_c10d import GroupName

from . import _checks
from ._calls import readable, store
from ._error import translated
from ._group import communicator


@torch.library.custom_op("roundel::all_reduce_add_norm", mutates_args=["residual"])
def _add_norm(
    partial: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, group_name: str
) -> Tensor:
    _checks.ungrouped()
    comm = communicator(_resolve_process_group(GroupName(group_name)), partial.device)
    total, output = (partial.new_empty(partial.shape) for _ in range(2))
    dense = readable(residual)
    operands = {"residual": dense, "weight": readable(weight), "output": output}
    if bias is not None:
        operands["bias"] = readable(bias)
    name = "add_rms_norm" if bias is None else "add_layer_norm"
    epilogue = roundel.Epilogue(name, weight.numel(), epsilon=epsilon, **operands)
    translated(lambda: comm.all_reduce(readable(partial), total, epilogue=epilogue))
    store(residual, dense)
    return output


@_add_norm.register_fake
def _(partial: Tensor, *_rest: object) -> Tensor:
    return partial.new_empty(partial.shape)


def _call(
    partial: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    group: dist.ProcessGroup | None,
) -> Tensor:
    if residual.shape != partial.shape or weight.shape != partial.shape[partial.dim() - weight.dim() :]:
        raise ValueError(
            f"for a partial sum of shape {partial.shape}, the residual must have that shape and the weight its last "
            f"axes, not {residual.shape} and {weight.shape}"
        )
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise ValueError("there is no default process group")
    output: Tensor = _add_norm(partial, residual, weight, bias, epsilon, group.group_name)
    return output


def all_reduce_add_rms_norm(
    partial: Tensor, residual: Tensor, weight: Tensor, epsilon: float, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Adds the sum of all ranks' `partial` to `residual`, in place, and gives the RMSNorm of that."""
    return _call(partial, residual, weight, None, epsilon, group)


def all_reduce_add_layer_norm(
    partial: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """The same with LayerNorm."""
    return _call(partial, residual, weight, torch.zeros_like(weight) if bias is None else bias, epsilon, group)
