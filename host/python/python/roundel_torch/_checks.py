"""Refuses wrong arguments on the caller's thread, before anything is sent."""

import math
from collections.abc import Sequence

import torch
from roundel import _native
from torch import Tensor


def only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"each rank must give one tensor, not {len(tensors)}")
    return tensors[0]


def usable(tensors: Sequence[Tensor], allows_sparse: bool = False) -> None:
    """They must be on one device, and have memory of their own."""
    if not tensors:
        raise ValueError("a list of tensors is empty")
    device = tensors[0].device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensors must be on the CPU or a CUDA device, not {device}")
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"a call's tensors must be on one device, not {device} and {tensor.device}")
        if tensor.layout != torch.strided and not (allows_sparse and tensor.is_sparse):
            raise ValueError(f"this call cannot take a tensor with the layout {tensor.layout}")
        if tensor.is_sparse or tensor.numel() == 0:
            continue
        # FSDP frees the storage under its parameters, and a wrapper such as DTensor has none.
        if tensor.data_ptr() == 0 or tensor.untyped_storage().nbytes() <= tensor.storage_offset() * tensor.itemsize:
            raise ValueError(f"a {type(tensor).__name__} of {tensor.numel()} elements has no memory of its own")


def ungrouped() -> None:
    """A group would put a call off, but not the copies that follow it."""
    if _native.is_grouped():
        raise ValueError("a process group's calls cannot be made within `roundel.Group`; a communicator's can")


def not_meta(values: Sequence[object]) -> None:
    """PyTorch answers a call on such tensors itself, and would leave the other ranks waiting."""
    for value in values:
        if isinstance(value, list | tuple):
            not_meta(value)
        elif isinstance(value, Tensor) and value.device.type == "meta":
            usable([value])


def same_type(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"a call's tensors must have one type, not {tensors[0].dtype} and {tensor.dtype}")


def rank_in(size: int, name: str, rank: int) -> int:
    if not 0 <= rank < size:
        raise ValueError(f"{name} {rank} is out of range for {size} ranks")
    return rank


def one_for_each(size: int, name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(tensors) != size:
        raise ValueError(f"the {name} must have a tensor for each of {size} ranks, not {len(tensors)}")
    return tensors


def count_is(name: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"the {name} has {tensor.numel()} elements, but must have {count}")


def part_counts(size: int, name: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """The elements in each rank's part of a tensor that is split along its first dimension, by default equally."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"the {name} has {total} rows, which cannot be split as {list(rows)} among {size} ranks")
    return [count * math.prod(tensor.shape[1:]) for count in rows]
