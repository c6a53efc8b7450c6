"""What start-up shows to a reader of the store, and whom it lets in."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from roundel import _native
from roundel_torch._rendezvous import share_ids

TIMEOUT = timedelta(seconds=60)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("ROUNDEL_SOCKET_IFNAME", "lo")
    monkeypatch.delenv("ROUNDEL_SECRET", raising=False)


class Watched:
    """A store that remembers all that was ever written to it."""

    def __init__(self):
        self.store, self.written = dist.HashStore(), []

    def set(self, key, value):
        self.written.append((key, value.encode() if isinstance(value, str) else value))
        self.store.set(key, value)

    def __getattr__(self, name):
        return getattr(self.store, name)


def meet(store):
    with ThreadPoolExecutor(3) as pool:
        ids, *others = pool.map(lambda rank: share_ids(store, rank, 3, TIMEOUT, 2), range(3))
    assert others == [ids, ids] and ids[0] != ids[1]
    return ids


@pytest.mark.parametrize("secret", ["", "a long random text"])
def test_no_part_of_an_id_is_written_and_no_key_is_left(monkeypatch, secret):
    monkeypatch.setenv("ROUNDEL_SECRET", secret)
    ids = meet(store := Watched())
    seen = b"".join(key.encode() + value for key, value in store.written)
    pieces = {id[start : start + 8] for id in ids for start in range(len(id) - 7)}
    assert not [piece for piece in pieces if piece in seen or piece.hex().encode() in seen]
    assert store.written and store.num_keys() == 0


@pytest.mark.parametrize("which", [0, -1], ids=["requests", "receipts"])
def test_what_an_earlier_job_left_is_harmless(monkeypatch, which):
    monkeypatch.setenv("ROUNDEL_SECRET", "the earlier job's")
    old_ids = meet(store := Watched())
    for key in {key for key, _ in store.written}:
        store.store.set(key, [value for other, value in store.written if other == key][which])
    monkeypatch.setenv("ROUNDEL_SECRET", "this job's")
    assert meet(store) != old_ids


def test_only_the_requests_maker_opens_an_intact_response():
    maker, other, third = (_native.Handshake(b"rank 1") for _ in range(3))
    response = _native.respond(b"rank 1", maker.request, b"ids")
    assert other.open(response) is None
    assert maker.open(response) == b"ids"
    assert third.open(_native.respond(b"rank 1", third.request, b"ids")[:-1]) is None
    assert _native.respond(b"rank 2", maker.request, b"ids") is None
    assert _native.respond(b"rank 1", b"", b"ids") is None


@pytest.mark.parametrize("theirs", ["", "another"])
def test_a_rank_without_the_secret_is_refused_at_once(tmp_path, theirs):
    def start(rank, secret):
        arguments = f"'roundel', 'file://{tmp_path}/store', world_size=2, rank={rank}"
        program = f"import torch.distributed as dist; dist.init_process_group({arguments})"
        variables = os.environ | {"ROUNDEL_SECRET": secret}
        return subprocess.Popen([sys.executable, "-c", program], env=variables, stderr=subprocess.PIPE, text=True)

    ranks = [start(0, "ours"), start(1, theirs)]
    try:
        for rank in ranks:
            assert "RoundelError: rank 0 and rank 1 have different secrets" in rank.communicate(timeout=60)[1]
    finally:
        for rank in ranks:
            rank.kill()
