"""Makes ranks agree on a type that travels as another, such as bool as bytes.

The native calls compare only the type that travels. So a call on any other type is preceded by an announcement: the
same operation on uint32, with a count that stands for the real type. Nobody reads its data, so a GPU does not wait for
it. A call on uint32 is announced too, so that it cannot be taken for an announcement.
"""

import re
import zlib
from collections.abc import Callable

import torch

from ._calls import TYPE_NAMES, Peers
from ._error import RoundelError, translated

UNANNOUNCED = TYPE_NAMES.keys() - {torch.uint32}
# These go by name, since a version of PyTorch may lack some.
NAMES = "bool int16 uint16 uint32 complex32 complex64 complex128 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
COUNTS = {f"torch.{name}": count for count, name in enumerate(NAMES.split(), 101)}
ANNOUNCED = {str(count): name for name, count in COUNTS.items()}
ORDINARY = {name: str(dtype) for dtype, name in TYPE_NAMES.items() if dtype in UNANNOUNCED}
DISAGREEMENT = re.compile(
    r"ranks disagree on the (?P<field>type|count) of (?P<call>[^:]*?) \((?P<details>[^:]*count (?P<count>\d+)[^:]*)\): "
    r"rank (?P<low>\d+) has (?P<first>\w+), and rank (?P<high>\d+) has (?P<second>\w+)"
)


def _count_for(name: str) -> int:
    return COUNTS.get(name) or max(COUNTS.values()) + 1 + zlib.crc32(name.encode()) % 997


def announce(peers: Peers, operation: str, tensor: torch.Tensor, root: int = 0) -> None:
    """Goes before that operation on the tensor, and fails where the operation would if it knew the real types."""
    if tensor.dtype in UNANNOUNCED:
        return
    name, is_root = str(tensor.dtype), peers.rank == root
    inputs, outputs = {
        "all_reduce": (1, 1),
        "reduce": (1, is_root),
        "broadcast": (is_root, 1),
        "all_gather": (1, peers.size),
        "reduce_scatter": (peers.size, 1),
        "all_to_all": (peers.size, peers.size),
        "gather": (1, peers.size * is_root),
        "scatter": (peers.size * is_root, 1),
    }[operation]
    input, output = (
        torch.empty(blocks * _count_for(name), dtype=torch.uint32, device=tensor.device) for blocks in (inputs, outputs)
    )
    try:
        peers.run(operation, input, output, root)
    except RoundelError as error:
        raise explained(error, {peers.rank: name}) from None


def announcements(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What is sent or received before the tensor."""
    if tensor.dtype in UNANNOUNCED:
        return []
    return [tensor.new_empty(_count_for(str(tensor.dtype)), dtype=torch.uint32)]


def explaining(call: Callable[[], object]) -> None:
    """Makes a call that may meet another rank's announcement, or the fault of an earlier one."""
    try:
        translated(call)
    except RoundelError as error:
        raise explained(error, {}) from None


def explained(error: RoundelError, announced: dict[int, str]) -> RoundelError:
    """Names the real types in an error about an announcement. `announced` has those that the caller knows, by rank."""
    found = DISAGREEMENT.search(str(error))
    if found is None:
        return error
    low, high, first, second = int(found["low"]), int(found["high"]), found["first"], found["second"]
    if found["field"] == "type" and "uint32" in (first, second):
        # The count in the message is the lower rank's.
        names = [ORDINARY.get(first) or ANNOUNCED.get(found["count"]), ORDINARY.get(second)]
    elif found["field"] == "count" and "uint32" in found["details"] and {first, second} <= ANNOUNCED.keys():
        names = [ANNOUNCED.get(first), ANNOUNCED.get(second)]
    else:
        return error
    first, second = (
        name or announced.get(rank, "a type that travels as another, such as torch.bool or torch.int16")
        for rank, name in zip((low, high), names, strict=True)
    )
    message = f"ranks disagree on the type of {found['call']}: rank {low} has {first}, and rank {high} has {second}"
    return RoundelError(message, error.kind, error.culprit)
