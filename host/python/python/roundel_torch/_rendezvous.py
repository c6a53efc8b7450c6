"""Rank 0 hands out a group's ids through PyTorch's store, sealed so that a reader of the store learns nothing.

A store outlives groups and restarts, and their names recur, so any key may hold an old value. Each rank therefore
makes a fresh request, and rank 0 responds under a key that is named after it. The rank then replaces its request with
a fresh receipt from the response, which tells rank 0 that the request was not an old one.
"""

import hashlib
import uuid
from contextlib import suppress
from datetime import timedelta

from roundel import _native
from torch._C._distributed_c10d import Store

from . import _clock
from ._error import RoundelError, translated

ACCEPTED, REFUSED = b"+", b"-"


def share_ids(store: Store, rank: int, size: int, timeout: timedelta, count: int) -> list[bytes]:
    if rank == 0:
        ids = [translated(_native.unique_id) for _ in range(count)]
        _respond(store, size, timeout, b"".join(ids))
        return ids
    whole = _request(store, rank, timeout)
    length = len(whole) // count
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def _request(store: Store, rank: int, timeout: timedelta) -> bytes:
    handshake = _native.Handshake(_request_key(rank).encode())
    key = _response_key(handshake.request)
    _set(store, _request_key(rank), handshake.request)
    if not _clock.poll(lambda: store.check([key]), timeout.total_seconds()):
        raise RoundelError(f"rank {rank} got no id from rank 0 in {timeout}", "Timeout", 0)
    receipt, _, response = store.get(key).partition(b" ")
    ids = handshake.open(response)
    _set(store, _request_key(rank), receipt + (REFUSED if ids is None else ACCEPTED))
    if ids is None:
        raise _different_secrets(rank)
    return ids


def _respond(store: Store, size: int, timeout: timedelta, ids: bytes) -> None:
    receipt, pending = uuid.uuid4().hex.encode(), list(range(1, size))
    responses: set[str] = set()
    refused: list[int] = []

    def is_served(peer: int) -> bool:
        key = _request_key(peer)
        if not store.check([key]):
            return False
        request = store.get(key)
        if request in (receipt + ACCEPTED, receipt + REFUSED):
            if request.endswith(REFUSED):
                refused.append(peer)
            _delete(store, key)
            return True
        if (response_key := _response_key(request)) not in responses:
            responses.add(response_key)
            # A request that fails its check may be an old one, so only its maker can say that the job cannot start.
            _set(store, response_key, receipt + b" " + (_native.respond(key.encode(), request, ids) or b""))
        return False

    def are_all_served() -> bool:
        pending[:] = [peer for peer in pending if not is_served(peer)]
        return not pending

    _clock.poll(are_all_served, timeout.total_seconds())
    # After a timeout, a rank may be between finding its response and reading it.
    if not pending:
        for key in responses:
            _delete(store, key)
    if refused:
        raise _different_secrets(min(refused))
    if pending:
        raise RoundelError.late(pending, f"join the process group in {timeout}")


def _request_key(rank: int) -> str:
    return f"roundel/requests/{rank}"


def _response_key(request: bytes) -> str:
    return f"roundel/responses/{hashlib.sha256(request).hexdigest()}"


def _set(store: Store, key: str, value: bytes) -> None:
    store.set(key, value)  # type: ignore[arg-type, unused-ignore]


def _delete(store: Store, key: str) -> None:
    # Not every store can delete, and nothing that is left is secret.
    with suppress(RuntimeError):
        store.delete_key(key)


def _different_secrets(rank: int) -> RoundelError:
    message = f"rank 0 and rank {rank} have different secrets; give every rank the same ROUNDEL_SECRET"
    return RoundelError(message, "Mismatch")
