"""The calls that only move data. Each runs to its end, or on a GPU is enqueued."""

from collections.abc import Sequence
from typing import NamedTuple

import roundel
from torch import Tensor

from ._calls import TYPE_NAMES, Peers, as_it_travels, joined, overlap, readable, room_for, store, store_parts, writable
from ._error import translated
from ._types import announce, announcements

# Below this, copying the parts of an all-gather costs less than a broadcast for each.
LEAST_BROADCAST_BYTES = 1 << 20


def broadcast(peers: Peers, tensor: Tensor, root: int) -> None:
    values = readable(tensor) if peers.rank == root else writable(tensor)
    announce(peers, "broadcast", tensor, root)
    peers.run("broadcast", values, values, root)
    if peers.rank != root:
        store(tensor, values)


def single(peers: Peers, operation: str, output: Tensor | None, input: Tensor | None, root: int = 0) -> None:
    """Any operation with at most one tensor on each side."""
    sent = None if input is None else readable(input)
    received = None if output is None else writable(output)
    either = input if output is None else output
    assert either is not None
    announce(peers, operation, either, root)
    peers.run(operation, sent, received, root)
    if output is not None and received is not None:
        store(output, received)


def all_gather(peers: Peers, outputs: Sequence[Tensor], input: Tensor) -> None:
    if input.nbytes < LEAST_BROADCAST_BYTES and all(output.numel() == input.numel() for output in outputs):
        whole = room_for(outputs)
        single(peers, "all_gather", whole, input)
        store_parts(outputs, whole)
        return
    sent, parts = readable(input), [writable(output) for output in outputs]
    # Another rank's broadcast could overwrite it before this one's had read it.
    if any(overlap(sent, part) for root, part in enumerate(parts) if root != peers.rank):
        sent = sent.clone()
    announce(peers, "broadcast", input)

    def broadcast_each() -> None:
        with roundel.Group():
            for root, part in enumerate(parts):
                peers.run("broadcast", sent, part, root)

    translated(broadcast_each)
    for output, part in zip(outputs, parts, strict=True):
        store(output, part)


def gather(peers: Peers, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
    whole = room_for(outputs) if peers.rank == root else None
    single(peers, "gather", whole, input, root)
    if whole is not None:
        store_parts(outputs, whole)


def scatter(peers: Peers, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    single(peers, "scatter", output, joined(inputs) if peers.rank == root else None, root)


def all_to_all_single(peers: Peers, output: Tensor, input: Tensor, counts: Sequence[Sequence[int]]) -> None:
    """`counts` has the elements for each rank in the input, and then in the output."""
    sent, received = readable(input), writable(output)
    scale = 1 if input.dtype in TYPE_NAMES else input.element_size()
    announce(peers, "all_to_all", input)
    peers.run("all_to_all", sent, received, counts=[[count * scale for count in side] for side in counts])
    store(output, received)


def all_to_all(peers: Peers, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    whole = room_for(outputs)
    all_to_all_single(peers, whole, joined(inputs), [[part.numel() for part in side] for side in (inputs, outputs)])
    store_parts(outputs, whole)


class Transfer(NamedTuple):
    tensor: Tensor
    is_send: bool
    peer: int


def transfer(peers: Peers, transfers: Sequence[Transfer]) -> None:
    """Sends and receives that progress together."""
    lent = [readable(tensor) if is_send else writable(tensor) for tensor, is_send, _ in transfers]
    with roundel.Group():
        for values, (_, is_send, peer) in zip(lent, transfers, strict=True):
            move = peers.comm.send if is_send else peers.comm.recv
            for message in [*announcements(values), as_it_travels(values)]:
                move(message, peer)
    for values, (tensor, is_send, _) in zip(lent, transfers, strict=True):
        if not is_send:
            store(tensor, values)
