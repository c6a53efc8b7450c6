"""Times a collective through the Python package, as collectives.c does, and with its arguments."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
import roundel
from numpy.typing import NDArray

Array = NDArray[Any]

KIND, RANKS, TYPE, OP, PLACE = sys.argv[1], int(sys.argv[2]), *sys.argv[3:6]
IS_IN_PLACE = "in_place" in PLACE
NAME, STORED = {"f32": ("float32", "f4"), "i32": ("int32", "i4"), "bf16": ("bfloat16", "u2")}[TYPE]


def encoded(numbers: Array) -> Array:
    return (numbers.astype("f4").view("u4") >> 16 if TYPE == "bf16" else numbers).astype(STORED)


def expected(rank: int, count: int) -> Array:
    index, block = numpy.arange(count), count // RANKS
    every = RANKS if OP == "max" else RANKS * (RANKS + 1) // 2
    place, factor = {
        "all_gather": (index % block, index // block + 1),
        "reduce_scatter": (rank * block + index[:block], every),
        "broadcast": (index, 1),
        "all_to_all": (rank * block + index % block, index // block + 1),
        "send_recv": (index, (rank - 1) % RANKS + 1),
    }.get(KIND, (index, every))
    return encoded(place % 61 * factor)


def caller(comm: roundel.Communicator, *arrays: Array) -> Callable[[int], None]:
    input, output = (roundel.View(array, NAME) if TYPE == "bf16" else array for array in arrays)
    after, before = (comm.rank + 1) % RANKS, (comm.rank - 1) % RANKS

    def send_recv(_root: int) -> None:
        with roundel.Group():
            comm.send(input, after)
            comm.recv(output, before)

    calls: dict[str, Callable[[int], None]] = {
        "all_reduce": lambda _: comm.all_reduce(input, output, op=OP),
        "all_gather": lambda _: comm.all_gather(input, output),
        "reduce_scatter": lambda _: comm.reduce_scatter(input, output, op=OP),
        "broadcast": lambda root: comm.broadcast(output, root=root),
        "reduce": lambda root: comm.reduce(input, output, op=OP, root=root),
        "all_to_all": lambda _: comm.all_to_all(input, output),
        "send_recv": send_recv,
    }
    return calls[KIND]


def measure(comm: roundel.Communicator, size: int, calls: int) -> float:
    count = size // numpy.dtype(STORED).itemsize

    def allocate() -> Array:
        return numpy.asarray(roundel.SharedArray(count, NAME)) if "shared" in PLACE else numpy.ones(count, STORED)

    input = allocate()
    output = input if IS_IN_PLACE else allocate()
    if KIND == "all_gather":
        input = input.reshape(RANKS, -1)[comm.rank * IS_IN_PLACE]
    elif KIND == "reduce_scatter":
        output = output.reshape(RANKS, -1)[comm.rank * IS_IN_PLACE]
    call, given, got = caller(comm, input, output), input.view("u4"), output.view("u4")
    gives = [KIND != "broadcast" or root == comm.rank for root in range(RANKS)]
    gets = [KIND not in ("broadcast", "reduce") or (root == comm.rank) == (KIND == "reduce") for root in range(RANKS)]

    input[:] = encoded(numpy.arange(len(input)) % 61 * (comm.rank + 1))
    call(0)
    if gets[0] and not numpy.array_equal(output, expected(comm.rank, count)):
        raise SystemExit(f"a wrong result of {count} elements")

    def repeat(calls: int, is_called: bool) -> float:
        comm.barrier()
        start = time.perf_counter()
        for number in range(calls):
            root = number % RANKS
            if gives[root]:
                given.fill(0x3C003C00 + number % 64)
            if is_called:
                call(root)
            if gets[root]:
                got.argmax()
        slowest = numpy.array([(time.perf_counter() - start) * 1e6 / calls])
        comm.all_reduce(slowest, op="max")
        return float(slowest[0])

    repeat(calls // 4 + 1, True)
    return repeat(calls, True) - repeat(calls, False)


def run(id: bytes, rank: int) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    with roundel.Communicator(id, rank, RANKS) as comm:
        for point in sys.argv[6:]:
            microseconds = measure(comm, *map(int, point.split(":")))
            if rank == 0:
                print(f"microseconds {microseconds}")


if __name__ == "__main__":
    id, context = roundel.unique_id(), multiprocessing.get_context("spawn")
    ranks = [context.Process(target=run, args=(id, rank)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
