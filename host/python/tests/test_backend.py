"""Starts each program in `programs` as a job. They use the installed package."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
ENVIRONMENT = os.environ | {"ROUNDEL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(ranks, program, *arguments, **variables):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", PROGRAMS / program, *arguments]
    subprocess.run(command, env=ENVIRONMENT | variables, check=True, timeout=300)


@contextmanager
def processes(ranks, program, folder, *arguments, **how):
    """Ranks that meet in a file. Unlike torchrun, this leaves the survivors of a fault alone."""
    command = [sys.executable, PROGRAMS / program, folder / "store"]
    started = [subprocess.Popen([*command, str(rank), *arguments], env=ENVIRONMENT, **how) for rank in range(ranks)]
    try:
        yield started
    finally:
        for process in started:
            process.kill()


@pytest.mark.parametrize("over_tcp", ["0", "1"])
def test_each_call_gives_what_gloo_gives(over_tcp):
    torchrun(3, "calls.py", NCCL_SHM_DISABLE=over_tcp)


def test_ddp_and_fsdp_train_as_with_gloo():
    torchrun(2, "training.py")


def test_calls_go_through_the_dispatcher():
    torchrun(2, "dispatcher.py")


def test_an_older_pytorch_is_refused():
    program = "import torch; torch.__version__ = '2.13.1+cpu'; import roundel_torch"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert "ImportError: roundel_torch needs PyTorch 2.14 or later, and this is 2.13.1+cpu" in ended.stderr


def test_ranks_that_disagree_on_a_type_are_told_both():
    torchrun(2, "dtypes.py")


def test_equal_values_average_to_that_value():
    torchrun(3, "arithmetic.py", "average")


def test_a_reproducible_summation_serves_reduce():
    torchrun(3, "arithmetic.py", "reproducible_reduce", ROUNDEL_SUMMATION="reproducible")


def test_faults_are_exceptions_that_name_the_rank(tmp_path):
    with processes(3, "faults.py", tmp_path) as ranks:
        assert [rank.wait(200) for rank in ranks] == [0, 0, -9]


@pytest.mark.parametrize("waits", ["python", "native"])
def test_a_stopped_job_goes_on(tmp_path, waits):
    with processes(2, "stopped.py", tmp_path, waits, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as ranks:
        stops = 0
        while ranks[1].stdout.readline():
            for rank in ranks:
                rank.send_signal(signal.SIGSTOP)
            time.sleep(3)
            for rank in ranks:
                rank.send_signal(signal.SIGCONT)
            ranks[1].stdin.write(b"\n")
            stops += 1
        assert [rank.wait(100) for rank in ranks] == [0, 0]
        assert stops == {"python": 4, "native": 3}[waits]


def test_a_rank_that_leaves_completes_its_calls(tmp_path):
    with processes(2, "leaving.py", tmp_path) as ranks:
        assert [rank.wait(100) for rank in ranks] == [0, 0]


@pytest.mark.parametrize("deed", ["barrier", "return", "raise"])
def test_a_gpus_fault_is_never_swallowed(deed):
    command = [sys.executable, PROGRAMS / "held_stream.py", deed]
    ended = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stdout) == (1, "ran\n"), ended.stderr
    assert "roundel: rank 1 has not made the call" in ended.stderr


def test_groups_take_options_and_partners_and_can_split_and_shrink():
    torchrun(3, "groups.py")


def test_the_survivors_go_on(tmp_path):
    with processes(3, "surviving.py", tmp_path) as ranks:
        assert [rank.wait(100) for rank in ranks] == [0, -9, 0]


@pytest.mark.skipif("EMULATOR_FOLDER" not in os.environ, reason="needs the emulated GPU: run scripts/check-python")
def test_the_rules_of_streams_hold_for_stand_ins_of_cuda_tensors():
    torchrun(3, "cuda_tensors.py", "--stand-in", LD_LIBRARY_PATH=os.environ["EMULATOR_FOLDER"])
