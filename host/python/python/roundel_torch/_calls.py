"""Tensors as a communicator's calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import roundel
import torch
from torch import Tensor

from ._error import translated

#: Roundel's own types, as its errors name them.
TYPE_NAMES = {
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int32: "int32",
    torch.uint32: "uint32",
    torch.int64: "int64",
    torch.uint64: "uint64",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}
ROOTED = {"broadcast", "reduce", "gather", "scatter"}


@dataclass(slots=True)
class Peers:
    rank: int
    size: int
    comm: roundel.Communicator

    def run(self, operation: str, input: Tensor | None, output: Tensor | None, root: int = 0, **how: Any) -> None:
        """Calls the method of that name on dense tensors."""
        if operation in ROOTED:
            how["root"] = root
        if input is not None and output is not None and self._clash(operation, input, output):
            input = input.clone()
        arrays = [None if tensor is None else as_it_travels(tensor) for tensor in (input, output)]
        translated(lambda: getattr(self.comm, operation)(*arrays, **how))

    def _clash(self, operation: str, input: Tensor, output: Tensor) -> bool:
        """Whether they overlap, but not as they would in place: there, the shorter is the rank's block of the other."""
        block, whole = sorted([input, output], key=lambda tensor: tensor.nbytes)
        offset = 0 if block.nbytes == whole.nbytes else self.rank * block.nbytes
        return operation != "all_to_all" and overlap(block, whole) and block.data_ptr() != whole.data_ptr() + offset


def overlap(first: Tensor, second: Tensor) -> bool:
    """Of dense tensors."""
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes)


def as_it_travels(tensor: Tensor) -> Tensor:
    """A type that Roundel lacks travels as bytes."""
    return tensor if tensor.dtype in TYPE_NAMES else retyped(tensor, torch.uint8)


def retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The memory of a dense tensor, as elements of a type."""
    return tensor if tensor.dtype == dtype else tensor.detach().as_strided([tensor.numel()], [1]).view(dtype)


def span(tensor: Tensor) -> tuple[int, int]:
    """The address and the bytes of a dense tensor."""
    return tensor.data_ptr(), tensor.nbytes


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory is just its elements, aligned and in order."""
    is_aligned = tensor.data_ptr() % tensor.element_size() == 0
    return is_aligned and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else writable(tensor).copy_(tensor.detach())


def writable(tensor: Tensor) -> Tensor:
    """The tensor, or a dense stand-in that `store` must then copy to it."""
    return tensor if is_dense(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def store(tensor: Tensor, values: Tensor) -> None:
    if values is not tensor:
        # This may be another thread than the caller's, and the tensor a parameter or an inference tensor.
        with torch.inference_mode():
            tensor.copy_(values.view(tensor.shape))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([readable(tensor).detach().view(-1) for tensor in tensors])


def room_for(tensors: Sequence[Tensor]) -> Tensor:
    """What `store_parts` then splits among them."""
    return tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))


def store_parts(tensors: Sequence[Tensor], values: Tensor) -> None:
    for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        store(tensor, part)
