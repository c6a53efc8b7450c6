import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Protocol, TypeAlias, TypedDict, final

from typing_extensions import Buffer, Self, Unpack

class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...

class _CudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...

_Array: TypeAlias = Buffer | _DLPack | _CudaArray | View
_Stream: TypeAlias = int | _CudaStream

class _Options(TypedDict, total=False):
    timeout: float | timedelta | None
    summation: str | None
    transport: str | None
    direct: bool | None
    buffer_sizes: dict[str, int] | None
    max_blocks: int | None
    reducers: Sequence[str] | None
    nvls: bool | None
    variables: dict[str, str] | None

class _How(TypedDict, total=False):
    stream: _Stream | None
    factor: float | _Array | None
    summation: str | None
    codec: str | None
    epilogue: Epilogue | None
    algorithm: str | None
    protocol: str | None
    channels: int | None

def unique_id(*, local: bool = False) -> bytes:
    """A new job's id, which holds its secret. A `local` one serves one machine, and opens no port."""

@final
class Communicator:
    """One rank. On the CPU a call returns when this rank's part is done, and on a GPU once it is enqueued.

    A call with no `output` works in place.
    """

    def __new__(cls, id: bytes, rank: int, ranks: int, *, device: object = None, **options: Unpack[_Options]) -> Self:
        """Joins a job, and waits until all its ranks have. The device is `cpu`, `cuda` or `cuda:N`."""

    @staticmethod
    def from_launcher(*, device: object = None, **options: Unpack[_Options]) -> Communicator:
        """Joins the job of `mpirun`, `srun` or `torchrun`. The device `cuda` is the local rank's GPU."""

    @staticmethod
    def init_all(devices: Sequence[object], **options: Unpack[_Options]) -> list[Communicator]:
        """Makes a rank on each device. Give each a thread, or make their calls in one `Group`."""

    @property
    def rank(self) -> int: ...
    @property
    def ranks(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def last_plan(self) -> Plan | None:
        """How the latest call that needed another rank ran."""

    def all_reduce(self, input: _Array, output: _Array | None = None, *, op: str = "sum", **how: Unpack[_How]) -> None:
        """Every rank gets the reduction of all inputs."""

    def all_gather(
        self, input: _Array, output: _Array | None = None, *, counts: Sequence[int] | None = None, **how: Unpack[_How]
    ) -> None:
        """Every rank gets all inputs, end to end. In place, the input is this rank's block."""

    def reduce_scatter(
        self,
        input: _Array,
        output: _Array | None = None,
        *,
        op: str = "sum",
        counts: Sequence[int] | None = None,
        **how: Unpack[_How],
    ) -> None:
        """Each rank gets the reduction of its block of every input. In place, that replaces its block."""

    def broadcast(self, input: _Array | None, output: _Array | None = None, *, root: int, **how: Unpack[_How]) -> None:
        """Every rank gets the root's input."""

    def reduce(
        self, input: _Array, output: _Array | None = None, *, root: int, op: str = "sum", **how: Unpack[_How]
    ) -> None:
        """The root gets the reduction of all inputs."""

    def all_to_all(
        self,
        input: _Array,
        output: _Array | None = None,
        *,
        counts: tuple[Sequence[int], Sequence[int]] | None = None,
        ranges: tuple[Sequence[range], Sequence[range]] | None = None,
        **how: Unpack[_How],
    ) -> None:
        """Part j of rank i's input becomes part i of rank j's output. Counts or ranges are the input's and then the
        output's."""

    def gather(
        self,
        input: _Array,
        output: _Array | None = None,
        *,
        root: int,
        counts: Sequence[int] | None = None,
        **how: Unpack[_How],
    ) -> None:
        """The root gets all inputs, end to end. Only it needs an output, and the counts."""

    def scatter(
        self,
        input: _Array | None,
        output: _Array,
        *,
        root: int,
        counts: Sequence[int] | None = None,
        **how: Unpack[_How],
    ) -> None:
        """Each rank gets its part of the root's input."""

    def send(self, input: _Array, peer: int, **how: Unpack[_How]) -> None:
        """It may block until it is received, so ranks that send to each other do so in a `Group`."""

    def recv(self, output: _Array, peer: int, **how: Unpack[_How]) -> None:
        """Receives the peer's next send, which must have the same count and type."""

    def barrier(self, **how: Unpack[_How]) -> None:
        """Ends on no rank before all have begun it."""

    def custom(self, name: str, input: _Array, output: _Array, *, op: str | None = None, **how: Unpack[_How]) -> None:
        """Runs a loaded `Custom` collective, or with an op a `CustomReduce` one."""

    def invariant_sum(self, pieces: Sequence[_Array], output: _Array, *, stream: _Stream | None = None) -> None:
        """Sums this rank's own pieces by the invariant summation's tree. No other rank takes part."""

    def overlap(self, stream: _Stream | None = None) -> Overlap:
        """Within `with`, this thread's calls run on the communicator's own stream, after this one."""

    def load(self, path: str | os.PathLike[str]) -> None:
        """Adds the collectives and reductions of a file from `roundel build`, which holds code. All ranks must."""

    def register_buffer(self, array: _Array) -> Registration:
        """Lends an array on a GPU to the peers, if its memory can be shared."""

    def transport(self, peer: int) -> str | None: ...
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """A communicator of the ranks that give the same colour, ordered by key. It is a collective."""

    def shrink(self, without: Sequence[int] = ...) -> tuple[Communicator, list[int]]:
        """Ends this communicator, and gives one of the ranks that are left, with their old numbers."""

    def set_timeout(self, timeout: float | timedelta) -> None: ...
    def check(self) -> None:
        """Raises what has ended the communicator, if anything has. It waits for no call."""

    def synchronize(self) -> None:
        """Waits for this rank's calls on its GPU, and raises their fault."""

    def abort(self) -> None:
        """Ends the communicator on every rank. Any thread may call it at any time."""

    def destroy(self) -> None:
        """Waits for this rank's calls, and frees it. So does leaving `with`, which aborts after an exception."""

    def __enter__(self) -> Self: ...
    def __exit__(
        self, cls: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...
    def _raise_fault(self) -> None: ...
    def _set_queue(self, drain: Callable[[], None] | None) -> None: ...

@final
class Group:
    """Within `with`, this thread's calls wait, and at its end progress together. After an exception none runs."""

    def __enter__(self) -> None: ...
    def __exit__(
        self, cls: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@final
class Overlap:
    """Calls on a communicator's own stream."""

    @property
    def stream(self) -> int:
        """That stream, for other work that belongs with the calls."""

    def keep(self, *objects: object) -> None:
        """Within `with`, keeps further objects alive for as long as the calls' arrays."""

    def wait(self, stream: _Stream | None = None) -> None:
        """Makes a stream wait for the calls: by default, those that they followed. The host does not wait."""

    def is_done(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, cls: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@final
class Epilogue:
    """A built-in epilogue on rows of a length, with its tensors and scalars by name."""

    def __new__(cls, name: str, row_len: int, /, **operands: float | _Array) -> Self: ...

@final
class View:
    """An array's bytes as elements of another type, such as one that its library lacks."""

    def __new__(cls, array: _Array, dtype: object) -> Self: ...
    @property
    def dtype(self) -> str: ...

@final
class SharedArray:
    """Memory that a node's ranks use in place. On the CPU it starts as zeros, and on a GPU as anything."""

    def __new__(cls, count: int, dtype: object, *, device: object = None) -> Self: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...

@final
class Registration:
    """It lasts until it is closed or dropped."""

    @property
    def is_shared(self) -> bool: ...
    def close(self) -> None: ...

@final
class Plan:
    @property
    def algorithm(self) -> str: ...
    @property
    def protocol(self) -> str: ...
    @property
    def channels(self) -> int: ...
    @property
    def is_direct(self) -> bool: ...
    @property
    def is_direct_if_shared(self) -> bool: ...
    @property
    def uses_switch(self) -> bool: ...

# The rest is for `roundel_torch` alone.

def respond(context: bytes, request: bytes, payload: bytes) -> bytes | None: ...

class Handshake:
    request: bytes
    def __init__(self, context: bytes) -> None: ...
    def open(self, response: bytes) -> bytes | None: ...

def is_grouped() -> bool: ...

class Mailbox:
    def __init__(self, id: bytes, rank: int, ranks: int, timeout: timedelta) -> None: ...
    def post(
        self, ticket: int, is_send: bool, peer: int | None, tag: int, buffer: tuple[int, int, str], timeout: timedelta
    ) -> None: ...
    def heed(self, ticket: int) -> None: ...
    def progress(self) -> list[tuple[int, int | Exception]]: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...
