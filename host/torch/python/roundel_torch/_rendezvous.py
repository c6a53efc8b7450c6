"""Rank 0 hands out a group's ids through PyTorch's store.

A store outlives groups and restarts, and their names recur, so any key may hold an old value. Each rank therefore
asks with a fresh nonce, and rank 0 answers under that.
"""

import time
import uuid
from datetime import timedelta

from torch._C._distributed_c10d import Store

from . import _native
from ._error import RoundelError


def share_ids(store: Store, rank: int, size: int, timeout: timedelta, count: int) -> list[bytes]:
    nonce = uuid.uuid4().hex
    if rank == 0:
        ids = [_native.unique_id() for _ in range(count)]
        _answer(store, size, timeout, nonce, " ".join([nonce, *(id.hex() for id in ids)]))
        return ids
    store.set(f"roundel/asks/{rank}", nonce)
    try:
        store.wait([f"roundel/ids/{nonce}"], timeout)
    except RuntimeError as error:
        raise RoundelError(f"rank {rank} got no id from rank 0: {error}", "Timeout", 0) from error
    receipt, *texts = store.get(f"roundel/ids/{nonce}").decode().split()
    store.set(f"roundel/asks/{rank}", receipt)
    return [bytes.fromhex(text) for text in texts]


def _answer(store: Store, size: int, timeout: timedelta, receipt: str, answer: str) -> None:
    def is_served(peer: int) -> bool:
        key = f"roundel/asks/{peer}"
        if not store.check([key]):
            return False
        nonce = store.get(key).decode()
        if nonce not in answered:
            answered.add(nonce)
            store.set(f"roundel/ids/{nonce}", answer)
        return nonce == receipt

    started, answered, pending = time.monotonic(), {receipt}, list(range(1, size))
    while pending := [peer for peer in pending if not is_served(peer)]:
        waited = time.monotonic() - started
        if waited > timeout.total_seconds():
            raise RoundelError.late(pending, f"join the process group in {timeout}")
        time.sleep(min(waited / 8, 0.1))
