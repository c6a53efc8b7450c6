"""One rank's communicators on its GPU: the group's, and one for each peer of a lone send or receive."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import torch
from roundel import Communicator
from torch import Tensor

from . import _clock
from ._error import RoundelError
from ._types import explaining
from ._work import Work

#: The two ranks of a pair's communicator, in order; or `None` for the group's.
Pair = tuple[int, int] | None


def _naming(pair: Pair, call: Callable[[], object]) -> None:
    """Makes a call, whose error would otherwise number a pair's ranks as if they were the group's first two."""
    try:
        explaining(call)
    except RoundelError as error:
        if pair is None or pair == (0, 1):
            raise
        message = f"between ranks {pair[0]} and {pair[1]}, which are here called 0 and 1: {error}"
        raise type(error)(message, error.kind, None if error.culprit is None else pair[error.culprit]) from None


class Gpu:
    def __init__(self, join: Callable[[torch.device, Pair], Communicator]) -> None:
        self._join = join
        self._device: torch.device | None = None
        self._comms: dict[Pair, Communicator] = {}
        self._streams: dict[int, torch.cuda.Stream] = {}

    def communicator(self, device: torch.device, pair: Pair = None) -> Communicator:
        if self._device not in (None, device):
            raise ValueError(f"this rank has used {self._device} in this process group, and cannot use {device}")
        if pair not in self._comms:
            _naming(pair, lambda: self._comms.setdefault(pair, self._join(device, pair)))
            self._device = device
        return self._comms[pair]

    def enqueue(
        self, run: Callable[[Communicator], None], work: Work, tensors: Sequence[Tensor], is_async: bool, pair: Pair
    ) -> None:
        """Has `run` make its calls on the current stream, or if they are asynchronous on the communicator's own."""
        device = tensors[0].device
        comm, stream = self.communicator(device, pair), torch.cuda.current_stream(device)
        with comm.overlap(stream.cuda_stream) if is_async else nullcontext() as overlap:
            if overlap is not None:
                overlap.keep(*tensors)
                stream = torch.cuda.ExternalStream(overlap.stream, device)
                work.overlaps = [(overlap, stream)]
            # The copies round a call belong on its stream too.
            with torch.cuda.stream(stream):
                _naming(pair, partial(run, comm))
        self._streams[stream.cuda_stream] = stream
        work.check = partial(_naming, pair, comm._raise_fault)
        work.finish()

    def each(self, action: Callable[[Communicator], None]) -> None:
        """Acts on every communicator, and then raises the first error."""
        errors = []
        for pair, comm in list(self._comms.items()):
            try:
                _naming(pair, partial(action, comm))
            except RoundelError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def set_timeout(self, timeout: timedelta) -> None:
        self.each(lambda comm: comm.set_timeout(timeout))

    def expect_success(self, seconds: float) -> None:
        """Raises unless every call ends well in that time. It releases no stream."""
        has_ended = _clock.poll(lambda: all(stream.query() for stream in self._streams.values()), seconds)
        self.each(lambda comm: comm._raise_fault())
        if not has_ended:
            raise RoundelError("a rank exits while its GPU is still busy", "Aborted")
