"""A call that may still be running."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from roundel import Overlap
from torch import Tensor
from torch.futures import Future

from . import _clock
from ._error import RoundelError, translated

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Keeps `torch.compile` out of a function that PyTorch calls, and out of all that it calls."""
    return cast(Function, torch.compiler.disable(function))


def _nothing() -> None:
    pass


class Work(dist.Work):
    # These defaults are the class's, so that a short call pays for none of them.
    #: Raises a fault that came after the call was enqueued.
    check: Callable[[], None] = staticmethod(_nothing)
    #: Called when the patience has run out.
    give_up: Callable[[], None] = staticmethod(_nothing)
    #: Starts the timeout of a send or a receive.
    start_clock: Callable[[], None] = staticmethod(_nothing)
    #: PyTorch's wrapper of this work, while `wait_tensor`'s registry holds it.
    registered: dist.Work | None = None
    #: What it has enqueued on a communicator's own stream, with that stream.
    overlaps: Sequence[tuple[Overlap, torch.cuda.Stream]] = ()
    #: Its place among its group's calls.
    number = 0
    has_ended = False
    #: Whether it had succeeded on the host before anyone could wait for it.
    is_settled = False
    _error: BaseException | None = None
    _sender = -1
    _event: torch.cuda.Event | None = None
    _listeners: tuple[Callable[[], None], ...] = ()
    _lock = threading.RLock()

    def __init__(self, description: str, outputs: Sequence[Tensor], patience: timedelta | None = None) -> None:
        """`patience` bounds a wait that nothing else would end."""
        super().__init__()
        self._description, self._outputs, self._patience = description, list(outputs), patience

    def finish(self, error: BaseException | None = None, sender: int = -1) -> None:
        if self._outputs and self._outputs[0].is_cuda and error is None and not self.overlaps:
            self._event = torch.cuda.current_stream(self._outputs[0].device).record_event()
        with self._lock:
            self._error, self._sender, self.has_ended = error, sender, True
            listeners, self._listeners = self._listeners, ()
        for listener in listeners:
            listener()

    def when_ended(self, listener: Callable[[], None], is_first: bool = False) -> None:
        with self._lock:
            if not self.has_ended:
                self._listeners = (listener, *self._listeners) if is_first else (*self._listeners, listener)
                return
        listener()

    def heed(self) -> None:
        """The program has begun to wait for it, in one way or another."""
        start_clock, self.start_clock = self.start_clock, _nothing
        if not self.has_ended:
            start_clock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU it makes the current stream wait. A timeout of 0 is none."""
        return self.is_settled or self._wait(timeout)

    @untraced
    def _wait(self, timeout: timedelta | None) -> bool:
        self.heed()
        limit, ended = timeout or self._patience, threading.Event()
        # A future's callback may block until this thread goes on.
        self.when_ended(ended.set, is_first=True)
        if not (_clock.wait_for(ended.wait, limit.total_seconds()) if limit else ended.wait()):
            if not timeout:
                self.give_up()
            raise RoundelError(f"{self._description} has not ended after {limit}", "Timeout")
        registered, self.registered = self.registered, None
        if registered is not None:
            # This takes it out of the registry, which would keep the tensors for ever.
            registered.synchronize()
        if (error := self.exception()) is not None:
            raise error
        self._order_stream()
        return True

    def _order_stream(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream(self._outputs[0].device).wait_event(self._event)
        for overlap, stream in self.overlaps:
            translated(partial(overlap.wait, torch.cuda.current_stream(stream.device).cuda_stream))

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        self.heed()
        has_ended = self.has_ended and (self._event is None or bool(self._event.query()))
        return has_ended and all(overlap.is_done() for overlap, _ in self.overlaps)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        if self._error is None:
            try:
                self.check()
            except RoundelError as error:
                return error
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        return self._sender

    _source_rank = source_rank

    def _get_sequence_number(self) -> int:
        return self.number

    @untraced
    def get_future(self) -> Future[list[Tensor]]:
        self.heed()
        future: Future[list[Tensor]] = Future(devices=[tensor.device for tensor in self._outputs[:1] if tensor.is_cuda])

        def settle() -> None:
            if (error := self.exception()) is None:
                # The future notes the current stream. The caller's must not wait until it uses the future.
                with torch.cuda.stream(self.overlaps[0][1]) if self.overlaps else nullcontext():
                    self._order_stream()
                    future.set_result(self._outputs)
            else:
                future.set_exception(error)  # type: ignore[arg-type]

        self.when_ended(settle)
        # To C++, the first future only holds the exception as its value. This one fails.
        return future.then(lambda settled: settled.value())


def all_of(works: Sequence[Work]) -> Work:
    outputs, left = [output for work in works for output in work._outputs], list(works)
    whole = Work("a coalesced call", outputs, max((work._patience for work in works if work._patience), default=None))

    def check() -> None:
        for work in works:
            work.check()

    def give_up() -> None:
        for work in works:
            work.give_up()

    def start_clock() -> None:
        for work in works:
            work.heed()

    whole.check, whole.give_up, whole.start_clock = check, give_up, start_clock
    whole.overlaps = list(dict.fromkeys(overlap for work in works for overlap in work.overlaps))

    def go_on() -> None:
        while left and left[-1].has_ended:
            left.pop()
        if left:
            left[-1].when_ended(go_on)
        else:
            whole.finish(next((work._error for work in works if work._error is not None), None))

    go_on()
    return whole
