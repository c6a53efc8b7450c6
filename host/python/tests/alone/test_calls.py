"""Each call gives what NumPy computes from all the ranks' inputs."""

import os
import subprocess

import numpy as np
import pytest
import roundel
from numpy.testing import assert_allclose, assert_array_equal

RANKS = 3
TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def inputs(count, dtype="float32"):
    """Small integers, which every order of reduction gives exactly."""
    return np.random.default_rng(count).integers(0, 5, (RANKS, count)).astype(dtype)


def blank(count, dtype="float32"):
    return np.full(count, 99, dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_all_reduce(on_ranks, dtype):
    def work(comm):
        for count in (0, 1, 70_001):
            for op in ("sum", "prod", "max", "min"):
                every = inputs(count, dtype)
                comm.all_reduce(own := every[comm.rank].copy(), output := blank(count, dtype), op=op)
                assert_array_equal(own, every[comm.rank])
                comm.all_reduce(own, op=op)
                assert_array_equal([own, output], [getattr(every, op)(0)] * 2)

    on_ranks(RANKS, work)


def test_averages_and_factors(on_ranks):
    def work(comm):
        every = inputs(9) * RANKS
        comm.all_reduce(every[comm.rank], output := blank(9), op="avg")
        assert_allclose(output, every.mean(0), rtol=1e-6)
        for factor in (comm.rank + 0.5, np.float32(comm.rank + 0.5), np.array([comm.rank + 0.5], "float32")):
            comm.all_reduce(every[comm.rank], output, factor=factor)
            assert_array_equal(output, (np.arange(RANKS) + 0.5) @ every)

    on_ranks(RANKS, work)


def test_a_factor_is_read_when_its_own_call_runs(on_ranks):
    def work(comm):
        factor, values = np.ones(1, "float32"), np.ones(5, "float32")
        with roundel.Group():
            comm.all_reduce(factor)
            comm.all_reduce(values, factor=factor)
        assert_array_equal(values, [RANKS * RANKS] * 5)

    on_ranks(RANKS, work)


def test_calls_by_blocks(on_ranks):
    def work(comm):
        every, rank = inputs(12), comm.rank
        block = slice(4 * rank, 4 * rank + 4)
        comm.all_gather(every[rank], output := blank(36))
        assert_array_equal(output, every.ravel())
        (whole := blank(12))[block] = every[0, block]
        comm.all_gather(whole)
        assert_array_equal(whole, every[0])
        comm.reduce_scatter(every[rank], output := blank(4))
        comm.reduce_scatter(own := every[rank].copy())
        assert_array_equal([output, own[block]], [every.sum(0)[block]] * 2)
        comm.all_to_all(every[rank], output := blank(12))
        comm.all_to_all(own := every[rank].copy())
        assert_array_equal([output, own], [every[:, block].ravel()] * 2)

    on_ranks(RANKS, work)


def test_uneven_calls(on_ranks):
    def work(comm):
        every, rank, counts = inputs(7), comm.rank, [2, 0, 5]
        parts = np.split(np.arange(7), [2, 2])
        own = parts[rank]
        comm.all_gather(every[0, own], output := blank(7), counts=counts)
        assert_array_equal(output, every[0])
        comm.reduce_scatter(every[rank], output := blank(len(own)), op="max", counts=counts)
        assert_array_equal(output, every.max(0)[own])
        comm.all_to_all(every[rank], output := blank(3 * len(own)), counts=(counts, [len(own)] * 3))
        assert_array_equal(output, every[:, own].ravel())
        ranges = [range(at, at + 1) for at in (4, 2, 0)]
        comm.all_to_all(every[rank], output := blank(5), ranges=(ranges, ranges))
        assert_array_equal(output[::-2], every[:, ranges[rank].start])
        assert_array_equal(output[1::2], 99)
        comm.gather(every[0, own], output := blank(7), root=1, counts=counts)
        assert_array_equal(output, every[0] if rank == 1 else 99)
        comm.scatter(every[0] if rank == 2 else None, output := blank(len(own)), root=2, counts=counts)
        assert_array_equal(output, every[0, own])

    on_ranks(RANKS, work)


@pytest.mark.parametrize("root", range(RANKS))
def test_rooted_calls(on_ranks, root):
    def work(comm):
        every, rank = inputs(6), comm.rank
        comm.broadcast(own := every[rank].copy(), root=root)
        comm.broadcast(every[root] if rank == root else None, output := blank(6), root=root)
        assert_array_equal([own, output], [every[root]] * 2)
        comm.reduce(own := every[rank].copy(), root=root)
        assert_array_equal(own, every.sum(0) if rank == root else every[rank])
        comm.gather(every[rank], output := blank(18), root=root)
        assert_array_equal(output, every.ravel() if rank == root else 99)
        comm.scatter(every[rank], output := blank(2), root=root)
        assert_array_equal(output, every[root, 2 * rank : 2 * rank + 2])

    on_ranks(RANKS, work)


def test_one_thread_drives_a_ring_of_sends_in_a_group():
    comms, every = roundel.Communicator.init_all(["cpu"] * RANKS, timeout=30), inputs(3_000_001)
    received = np.zeros_like(every)
    with pytest.raises(KeyError), roundel.Group():
        comms[0].barrier()
        raise KeyError
    with roundel.Group():
        for comm in comms:
            with roundel.Group():
                comm.send(every[comm.rank].copy(), (comm.rank + 1) % RANKS)
            comm.recv(received[comm.rank], (comm.rank - 1) % RANKS)
            comm.barrier()
        assert not received.any()
    assert_array_equal(received, np.roll(every, 1, 0))


def test_a_call_can_force_its_plan(on_ranks):
    def work(comm):
        assert comm.last_plan is None and comm.transport(1 - comm.rank).lower() == "shm"
        comm.all_reduce(blank(1 << 16), algorithm="ring", protocol="ll", channels=2)
        return comm.last_plan.algorithm, comm.last_plan.protocol, comm.last_plan.channels

    assert on_ranks(2, work, transport="shm") == [("ring", "LL", 2)] * 2


def test_the_invariant_summation_gives_the_same_bits_on_any_ranks(on_ranks):
    pieces = np.random.default_rng(0).normal(size=(4, 1000)).astype("float16")

    def work(comm):
        comm.invariant_sum(list(np.split(pieces, comm.ranks)[comm.rank]), own := blank(1000, "float16"))
        comm.all_reduce(own)
        return own

    for ranks in (1, 2, 4):
        for total in on_ranks(ranks, work, summation="invariant"):
            assert_array_equal(total, (pieces[0] + pieces[1]) + (pieces[2] + pieces[3]))


def test_an_epilogue_and_a_codec(on_ranks):
    every = np.random.default_rng(0).normal(size=(RANKS, 5, 300)).astype("float32")

    def work(comm):
        residual, weight, output = every[0].copy(), every[1, 0], np.empty_like(every[0])
        norm = roundel.Epilogue("add_rms_norm", 300, residual=residual, weight=weight, output=output, epsilon=1e-5)
        comm.all_reduce(every[comm.rank].copy(), epilogue=norm)
        total = every.sum(0) + every[0]
        assert_allclose(residual, total, atol=1e-5)
        assert_allclose(output, total / np.sqrt((total**2).mean(1, keepdims=True) + 1e-5) * weight, atol=1e-5)
        comm.all_reduce(every[comm.rank], output, codec="int8")
        assert 1e-3 < abs(output - every.sum(0)).max() < 0.1
        return output

    first, *others = on_ranks(RANKS, work)
    assert_array_equal(others, [first] * 2)


def test_split_and_shrink(on_ranks):
    def work(comm):
        part = comm.split(None if comm.rank == 1 else 7, key=RANKS - comm.rank)
        comm.barrier()
        if part is None:
            return comm.destroy()
        part.all_gather(np.array([comm.rank]), order := blank(2, "int64"))
        smaller, old = comm.shrink([1])
        smaller.all_reduce(total := np.array([comm.rank + 1]))
        with pytest.raises(roundel.Error, match="destroyed or shrunk"):
            comm.barrier()
        return order.tolist(), old, total.item()

    assert on_ranks(RANKS, work) == [([2, 0], [0, 2], 4), None, ([2, 0], [0, 2], 4)]


PLUGIN = """
#[roundel::reduction]
fn either(a: u32, b: u32) -> u32 { a | b }

#[roundel::collective(CustomReduce)]
pub fn scan(at: Mesh) {
    promise(|_, from, _| from <= at.rank);
    if at.rank == 0 {
        copySend(chunk(0)).to(1);
    } else if at.rank + 1 < at.len {
        recvReduceCopySend(chunk(0)).from(at.rank - 1).to(at.rank + 1);
    } else {
        recvReduceCopy(chunk(0)).from(at.rank - 1);
    }
}
"""


@pytest.mark.skipif("COMMAND_UNDER_TEST" not in os.environ, reason="needs the command: run scripts/check-python")
def test_a_loaded_collective_and_reduction(on_ranks, tmp_path):
    (tmp_path / "own.rs").write_text(PLUGIN)
    for_the_cpu = os.environ | {"ROUNDEL_PTX_TARGETS": "none", "ROUNDEL_REQUIRE_PTX": "0"}
    subprocess.run([os.environ["COMMAND_UNDER_TEST"], "build", "own.rs"], cwd=tmp_path, env=for_the_cpu, check=True)

    def work(comm):
        comm.load(tmp_path / "own.roundel")
        own, output = np.array([3 << comm.rank], "uint32"), blank(1, "uint32")
        comm.custom("scan", own, output, op="sum")
        comm.all_reduce(own, op="either")
        return output.item(), own.item()

    assert on_ranks(RANKS, work) == [(3, 15), (9, 15), (21, 15)]
