"""Which objects a call takes, and what it says of the rest."""

import array
import ctypes
import inspect
import re
import subprocess
import sys
import tracemalloc
import weakref
from datetime import timedelta

import numpy as np
import pytest
import roundel
from numpy.testing import assert_array_equal


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def test_any_librarys_array_is_used_in_place(on_ranks):
    def work(comm):
        shared = roundel.SharedArray(1 << 18, np.float32)
        assert (len(shared), shared.dtype, shared.device) == (1 << 18, "float32", "cpu")
        for given in [array.array("d", [0, 0]), bytearray(2), (ctypes.c_int32 * 2)(), np.zeros(()), shared]:
            np.asarray(memoryview(given))[...] = comm.rank + 1
            comm.all_reduce(given)
            assert_array_equal(memoryview(given), 3)
        comm.all_reduce(OnlyDLPack(values := np.full((2, 3), comm.rank + 1)))
        assert_array_equal(values, 3)
        comm.all_gather(bytes([comm.rank]), both := bytearray(2))
        assert both == b"\0\1"

    on_ranks(2, work)


def test_a_view_gives_a_type_that_numpy_lacks(on_ranks):
    def work(comm):
        bits = (np.array([1.5, -2], "float32").view("uint32") >> 16).astype("uint16")
        comm.all_reduce(roundel.View(bits, "bfloat16"))
        return (bits.astype("uint32") << 16).view("float32").tolist()

    assert on_ranks(2, work) == [[3, -4]] * 2


def read_only():
    return np.broadcast_to(np.ones(4), 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda comm: comm.all_reduce([1, 2]), "is a list"),
        (lambda comm: comm.all_reduce(np.ones(4)[::2]), "not contiguous"),
        (lambda comm: comm.all_reduce(np.ones((2, 3)).T), "not contiguous"),
        (lambda comm: comm.all_reduce(OnlyDLPack(np.ones(4)[::-1])), "not contiguous"),
        (lambda comm: comm.all_reduce(read_only()), "read-only"),
        (lambda comm: comm.all_reduce(OnlyDLPack(read_only())), "read-only"),
        (lambda comm: comm.all_reduce(np.ones(4, "int16")), "which Roundel lacks"),
        (lambda comm: comm.all_reduce(np.ones(4, ">f4")), "which Roundel lacks"),
        (lambda comm: comm.all_reduce(roundel.View(np.array([None]), "uint8")), "Python objects"),
        (lambda comm: comm.all_reduce(roundel.View(bytearray(3), "float16")), "does not hold whole elements"),
        (lambda comm: comm.all_reduce(np.frombuffer(bytearray(9), "float64", offset=1)), "align"),
        (lambda comm: comm.all_reduce(np.ones(4), np.ones(8, "float32")), "float64, and the output float32"),
        (lambda comm: comm.all_reduce(np.ones(4), np.ones(5)), "5"),
        (lambda comm: comm.all_reduce((values := np.ones(5))[1:], values[:4]), "overlap"),
        (lambda comm: comm.all_reduce(np.ones(4), op="mean"), "no op `mean`; choose from sum"),
        (lambda comm: comm.all_reduce(np.ones(4), op="max", factor=2), "only a sum"),
        (lambda comm: comm.all_reduce(np.ones(4, "uint8"), factor=256), "256 is no uint8"),
        (lambda comm: comm.all_reduce(np.ones(4), codec="zip"), "no codec `zip`"),
        (lambda comm: comm.all_reduce(np.ones(4), channels="two"), "`channels` is wrong"),
        (lambda comm: comm.all_reduce(np.ones(4), stream=0), "takes no stream"),
        (lambda comm: comm.all_reduce(np.ones(4, "f4"), epilogue=roundel.Epilogue("to_f32", 4)), "output"),
        (lambda comm: comm.broadcast(np.ones(4), root=1), "1"),
        (lambda comm: comm.overlap(), "only a communicator on a GPU"),
        (lambda comm: comm.shrink([1]), "out of range"),
        (lambda comm: comm.shrink([0]), "without itself"),
        (lambda comm: comm.broadcast(np.ones(4), root=-1), "negative .* `-1`"),
        (lambda comm: comm.all_gather(np.ones(4), np.ones(4), counts=[-4]), "negative"),
        (lambda comm: comm.set_timeout(timedelta(0)), "positive"),
        (lambda comm: comm.set_timeout(float("nan")), "positive"),
        (lambda comm: roundel.SharedArray(1 << 62, "float64"), "more than memory"),
        (lambda comm: roundel.Communicator(b"short", 0, 1), "id"),
        (lambda comm: roundel.Communicator.init_all(["tpu"]), "not `tpu`"),
    ],
)
def test_a_wrong_argument_is_named_and_harms_nothing(comm, call, words):
    with pytest.raises(roundel.ArgumentError, match=words) as raised:
        call(comm)
    assert isinstance(raised.value, ValueError) and raised.value.kind == "InvalidArgument"
    comm.all_reduce(np.ones(1), output := np.zeros(1))
    assert output == 1


def test_an_unknown_keyword_is_refused(comm):
    with pytest.raises(TypeError, match="all_reduce.* unexpected keyword argument 'sumation'"):
        comm.all_reduce(np.ones(1), sumation=None)
    assert "summation" in inspect.signature(comm.all_reduce).parameters
    with pytest.raises(TypeError, match="no option `time_out`; choose from timeout"):
        roundel.Communicator.init_all(["cpu"], time_out=1)


def test_a_group_keeps_its_arrays_from_being_resized(comm):
    with roundel.Group():
        comm.all_reduce(values := bytearray(4))
        with pytest.raises(BufferError):
            values.clear()
    values.clear()


def test_a_group_keeps_numpys_arrays_alive_and_whole(comm):
    outputs = [np.zeros(4) for _ in range(9)]
    with roundel.Group():
        for number, output in enumerate(outputs):
            comm.all_reduce(values := np.full(4, float(number)), output)
        with pytest.raises(ValueError, match="resize"):
            values.resize(1 << 20)
        last = weakref.ref(values)
        del values
        assert last() is not None
    assert last() is None
    assert_array_equal(outputs, [[number] * 4 for number in range(9)])


LAYOUTS = {
    "flat": lambda values: values,
    "rows": lambda values: values.reshape(2, 3, 2),
    "columns": lambda values: values.reshape(3, 4).T,
    "one column": lambda values: values.reshape(1, 12).T,
    "tail": lambda values: values[5:],
    "strided": lambda values: values[::2],
    "reversed": lambda values: values[::-1],
    "scalar": lambda values: values[3:4].reshape(()),
    "empty": lambda values: values.reshape(3, 4)[:0],
    "read-only": lambda values: np.broadcast_to(values, 12),
    "not to be written": lambda values: np.broadcast_arrays(values, np.ones((1, 12)))[0],
    "misaligned": lambda values: np.ndarray(12, values.dtype, bytearray(b"\0" + values.tobytes()), 1),
    "subclass": lambda values: values.view(np.recarray),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wrap", [lambda given: given, lambda given: roundel.View(given, "bfloat16")])
def test_numpys_array_is_read_as_its_buffer_is(on_ranks, layout, wrap):
    def outcome(comm, dtype, offer):
        values = LAYOUTS[layout](np.arange(comm.rank, comm.rank + 12).astype(dtype))
        try:
            comm.all_reduce(wrap(offer(values)))
        except roundel.ArgumentError as error:
            return re.sub("0x[0-9a-f]+", "", str(error))
        return values.tolist()

    def work(comm):
        for dtype in [*"?bBhHiIlLqQefdFS", ">i4", ">f8", "<f4", "i4,f4"]:
            assert outcome(comm, dtype, lambda values: values) == outcome(comm, dtype, memoryview), dtype

    on_ranks(2, work)


def test_numpys_plain_arrays_are_not_exported(comm):
    # NumPy keeps a record with each array that it has exported.
    def bytes_kept(offer):
        arrays = [np.ones(4) for _ in range(1000)]
        tracemalloc.start()
        for values in arrays:
            comm.all_reduce(offer(values))
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return kept

    assert 4 * bytes_kept(lambda values: values) < bytes_kept(memoryview)


def test_a_program_without_numpy_does_not_import_it():
    program = "import roundel, sys; roundel.Communicator.init_all(['cpu'])[0].all_reduce(bytearray(4))"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'numpy' not in sys.modules"], check=True, timeout=60)


def test_a_records_field_may_have_any_name(comm):
    records = np.array([(1, 2.5)], [("Offset", "i4"), ("value", "f4")])
    comm.broadcast(roundel.View(records, "uint8"), roundel.View(copy := np.zeros_like(records), "uint8"), root=0)
    assert copy == records
