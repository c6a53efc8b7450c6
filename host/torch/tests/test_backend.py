"""Starts each program in `programs` as a job. They use the installed package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
ENVIRONMENT = os.environ | {"ROUNDEL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(ranks, program, **variables):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", PROGRAMS / program]
    subprocess.run(command, env=ENVIRONMENT | variables, check=True, timeout=300)


@pytest.mark.parametrize("over_tcp", ["0", "1"])
def test_each_call_gives_what_gloo_gives(over_tcp):
    torchrun(3, "calls.py", NCCL_SHM_DISABLE=over_tcp)


def test_ddp_and_fsdp_train_as_with_gloo():
    torchrun(2, "training.py")


def test_faults_are_exceptions_that_name_the_rank(tmp_path):
    # Not under torchrun, which would end the survivors.
    command = [sys.executable, PROGRAMS / "faults.py", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], env=ENVIRONMENT) for rank in range(3)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0, -9]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.skipif("EMULATOR_FOLDER" not in os.environ, reason="needs the emulated GPU: run scripts/check-torch")
def test_the_native_module_runs_on_a_gpus_stream():
    variables = {"LD_LIBRARY_PATH": os.environ["EMULATOR_FOLDER"]}
    subprocess.run([sys.executable, PROGRAMS / "emulated.py"], env=ENVIRONMENT | variables, check=True, timeout=300)
