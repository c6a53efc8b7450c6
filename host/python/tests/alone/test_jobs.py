"""Processes, faults and signals."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import roundel

LAUNCHED = """
import sys, numpy, roundel
with roundel.Communicator.from_launcher(timeout=60) as comm:
    shared = numpy.asarray(roundel.SharedArray(1 << 20, "float32"))
    shared[:] = comm.rank + 1
    comm.all_reduce(shared)
    print(comm, set(shared.tolist()), comm.last_plan.is_direct_if_shared, "torch" in sys.modules)
"""


def test_processes_join_by_a_launchers_variables():
    job = {"ROUNDEL_JOB": str(uuid.uuid4()), "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
    variables = [os.environ | job | {"PMI_RANK": rank, "MPI_LOCALRANKID": rank} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, "-c", LAUNCHED], env=each, stdout=subprocess.PIPE) for each in variables]
    for rank, process in enumerate(ranks):
        printed = process.communicate(timeout=100)[0].decode()
        assert printed == f"<roundel.Communicator: rank {rank} of 2, on cpu> {{3.0}} True False\n"


def test_ranks_that_disagree_are_told(on_ranks):
    def work(comm):
        with pytest.raises(roundel.Error, match="disagree on the count") as raised:
            comm.all_reduce(np.ones(3 + comm.rank))
        return raised.value.kind

    assert on_ranks(2, work) == ["Mismatch"] * 2


def test_a_timeout_names_the_late_rank():
    prompt, _late = roundel.Communicator.init_all(["cpu"] * 2, timeout=0.5)
    with pytest.raises(roundel.Error, match="rank 1") as raised:
        prompt.barrier()
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.kind, error.culprit) == ("Timeout", 1)


def test_an_exception_within_with_frees_the_peers():
    failing, waiting = roundel.Communicator.init_all(["cpu"] * 2, timeout=60)
    with pytest.raises(KeyError), failing:
        raise KeyError
    with pytest.raises(roundel.Error) as raised:
        waiting.barrier()
    assert (raised.value.kind, raised.value.culprit) == ("Aborted", 0)


def test_a_blocked_call_lets_other_threads_run():
    blocked, _absent = roundel.Communicator.init_all(["cpu"] * 2, timeout=60)
    threading.Timer(0.2, blocked.abort).start()
    with pytest.raises(roundel.Error) as raised:
        blocked.barrier()
    assert raised.value.kind == "Aborted"


def behind_another_threads_call(comm):
    threading.Thread(target=pytest.raises, args=[roundel.Error, comm.barrier]).start()
    time.sleep(0.1)
    comm.barrier()


BLOCKING = {
    "behind": behind_another_threads_call,
    "all_reduce": lambda comm: comm.all_reduce(np.ones(4)),
    "recv": lambda comm: comm.recv(np.ones(4), 1),
    "split": lambda comm: comm.split(0),
    "shrink": lambda comm: comm.shrink(),
    "init": lambda comm: roundel.Communicator(roundel.unique_id(), 0, 2, timeout=60),
}


@pytest.mark.parametrize("name", BLOCKING)
def test_ctrl_c_ends_a_blocked_call(name):
    blocked, _absent = roundel.Communicator.init_all(["cpu"] * 2, timeout=60)
    # A shell has its background jobs ignore the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        BLOCKING[name](blocked)
    assert time.monotonic() - started < 30, "only the timeout ended the call"


@pytest.mark.skipif("EMULATOR_FOLDER" not in os.environ, reason="needs the emulated GPU: run scripts/check-python")
@pytest.mark.parametrize("gpus", ["1", "2"])
def test_streams_and_graphs_on_the_emulator(gpus):
    variables = {"LD_LIBRARY_PATH": os.environ["EMULATOR_FOLDER"], "GPU_EMULATOR_DEVICES": gpus}
    program = Path(__file__).parents[1] / "programs/streams.py"
    subprocess.run([sys.executable, program], env=os.environ | variables, check=True, timeout=300)
