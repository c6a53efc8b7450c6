"""The tests of `roundel` itself, which need only NumPy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import roundel


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("ROUNDEL_SOCKET_IFNAME", "lo")


@pytest.fixture
def on_ranks():
    """Runs a function of a communicator on some threads, and gives their results."""

    def run(ranks, work, **options):
        comms = roundel.Communicator.init_all(["cpu"] * ranks, **{"timeout": 30} | options)
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(work, comms))

    return run


@pytest.fixture
def comm():
    with roundel.Communicator.init_all(["cpu"])[0] as only:
        yield only
