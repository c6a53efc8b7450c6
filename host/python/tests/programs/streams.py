"""`roundel` on two ranks of real or emulated GPUs. One thread drives both, so it can hold a call up."""

import time
import weakref
from contextlib import ExitStack

import roundel
from driver import GPUS, Floats, Stream

COUNT = 1001
streams, seconds = ([Stream(rank % GPUS) for rank in range(2)] for _ in range(2))
arrays, others = ([Floats(stream, COUNT) for stream in each] for each in (streams, seconds))
shared = [roundel.SharedArray(COUNT, "float32", device=f"cuda:{stream.gpu}") for stream in streams]
rows = [[Floats(stream, COUNT) for _ in range(3)] for stream in streams]
comms = roundel.Communicator.init_all([f"cuda:{stream.gpu}" for stream in streams], timeout=60)


def together(call):
    with roundel.Group():
        for rank, comm in enumerate(comms):
            call(rank, comm)


def start(targets=arrays):
    for rank, array in enumerate(targets):
        array.fill(rank + 1)


def hold(targets, *expected):
    assert (found := [array.values() for array in targets]) == [{value} for value in expected], found


def exchange(rank, comm, **how):
    comm.send(arrays[rank], 1 - rank, **how)
    comm.recv(others[rank], 1 - rank, **how)


def a_call_runs_on_its_arrays_stream():
    start()
    together(lambda rank, comm: comm.all_reduce(arrays[rank]))
    hold(arrays, 3, 3)


def an_output_on_another_stream_waits_for_the_call():
    start()
    start(others)
    comms[0].all_reduce(arrays[0], others[0])
    time.sleep(0.2)
    assert not seconds[0].query()
    comms[1].all_reduce(arrays[1], others[1])
    hold(others, 3, 3)


def a_chosen_stream_alone_waits():
    start()
    hold(arrays, 1, 2)
    comms[0].all_reduce(arrays[0], stream=seconds[0])
    streams[0].call("cuStreamSynchronize")
    assert not seconds[0].query()
    comms[1].all_reduce(arrays[1], stream=seconds[1].handle.value)
    for comm in comms:
        comm.synchronize()
    hold(arrays, 3, 3)


def an_overlap_leaves_its_stream_free_until_the_wait():
    start()
    with comms[0].overlap() as overlap:
        comms[0].all_reduce(arrays[0])
    hold([rows[0][0].fill(7)], 7)
    assert not overlap.is_done()
    overlap.wait()
    assert not streams[0].query()
    comms[1].all_reduce(arrays[1])
    hold(arrays, 3, 3)
    assert overlap.is_done()


def an_array_is_kept_until_its_call_has_ended():
    for block in (ExitStack(), comms[0].overlap()):
        start()
        reference = weakref.ref(alias := Floats(streams[0], COUNT, arrays[0].address.value))
        with block:
            comms[0].all_reduce(alias)
        del alias, block
        assert reference() is not None
        comms[1].all_reduce(arrays[1])
        for comm in comms:
            comm.synchronize()
        hold(arrays, 3, 3)
        comms[0].synchronize()
        assert reference() is None


def sends_stay_on_the_gpus():
    start()
    together(exchange)
    hold(others, 2, 1)


def a_graph_replays_overlapped_calls_and_sends():
    with ExitStack() as captures:
        launches = [captures.enter_context(stream.capture()) for stream in streams]
        with comms[0].overlap(streams[0]) as first, comms[1].overlap(streams[1]) as second:
            together(exchange)
            together(lambda rank, comm: comm.all_reduce(arrays[rank]))
        first.wait()
        second.wait()
    start()
    for _ in range(3):
        for launch in launches:
            launch()
    hold(arrays, 12, 12)
    hold(others, 6, 6)


def a_shared_array_is_registered():
    views = [Floats(streams[at], COUNT, shared[at].__cuda_array_interface__["data"][0]) for at in range(2)]
    registrations = [comm.register_buffer(array) for comm, array in zip(comms, shared, strict=True)]
    assert all(registration.is_shared for registration in registrations)
    start(views)
    together(lambda rank, comm: comm.all_reduce(shared[rank], stream=streams[rank]))
    hold(views, 3, 3)


def an_epilogue_takes_the_gpus_arrays():
    def add_and_norm(rank, comm):
        residual, weight, output = rows[rank]
        operands = {"residual": residual.fill(1), "weight": weight.fill(5), "output": output, "epsilon": 0}
        comm.all_reduce(arrays[rank], epilogue=roundel.Epilogue("add_rms_norm", COUNT, **operands))

    start()
    together(add_and_norm)
    hold(rows[0] + rows[1], *[4, 5, 5] * 2)


def memory_that_lies_elsewhere_is_refused():
    wrong = [(bytearray(4), "is on cpu"), (Floats(streams[0], 1, 4096), "CUDA has no memory at 0x1000")]
    for array, words in wrong + [(arrays[1], "is on cuda:1")] * (GPUS > 1):
        try:
            comms[0].all_reduce(array)
        except roundel.ArgumentError as error:
            assert words in str(error), error
        else:
            raise AssertionError(f"it was not told that the array {words}")


for case in [
    a_call_runs_on_its_arrays_stream,
    an_output_on_another_stream_waits_for_the_call,
    a_chosen_stream_alone_waits,
    an_overlap_leaves_its_stream_free_until_the_wait,
    an_array_is_kept_until_its_call_has_ended,
    sends_stay_on_the_gpus,
    a_graph_replays_overlapped_calls_and_sends,
    a_shared_array_is_registered,
    an_epilogue_takes_the_gpus_arrays,
    memory_that_lies_elsewhere_is_refused,
]:
    print(case.__name__, flush=True)
    case()
    for comm in comms:
        comm.synchronize()
