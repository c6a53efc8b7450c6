"""The two threads of a process group. Each starts when it is first needed."""

import copy
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import count

import torch
from roundel import Communicator, _native
from torch import Tensor

from . import _clock
from ._calls import readable, span, store, writable
from ._error import RoundelError
from ._work import Work


class Sequencer:
    """Runs the collectives on the host in order: on the caller's thread if it would only wait, and else on its own."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._changed = threading.Condition()
        self._queue: deque[tuple[Callable[[], None], Work]] = deque()
        #: The thread that is running a job.
        self._runner: int | None = None
        self._drainers = 0
        self._is_closed = False
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], None], work: Work, is_async: bool) -> None:
        with self._changed:
            if self._is_closed:
                raise RoundelError("the process group has been destroyed", "Aborted")
            is_queued = is_async or self._runner is not None or bool(self._queue)
            if is_queued:
                self._queue.append((job, work))
                self._comm._set_queue(self._drain)
                self._changed.notify_all()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name="roundel-calls", daemon=True)
                    self._thread.start()
            else:
                self._runner = threading.get_ident()
        if is_queued:
            # A future's callback may wait for its call, which no other thread would run.
            while threading.current_thread() is self._thread and not work.is_completed():
                self._run_next()
            return
        try:
            job()
        finally:
            self._release()
        work.finish()

    def _release(self) -> None:
        with self._changed:
            self._runner = None
            if not self._queue:
                self._comm._set_queue(None)
            # The group's thread sleeps on through calls that never came to it.
            if self._queue or self._is_closed or self._drainers:
                self._changed.notify_all()

    def _drain(self) -> None:
        """Keeps a call that is made on the communicator itself from overtaking the queue."""
        if self._runner == threading.get_ident():
            return
        while threading.current_thread() is self._thread and self._queue:
            self._run_next()
        with self._changed:
            self._drainers += 1
            try:
                self._changed.wait_for(self._is_idle)
            finally:
                self._drainers -= 1

    def _is_idle(self) -> bool:
        return not self._queue and self._runner is None

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._runner is None and (self._queue or self._is_closed))
            if not self._queue:
                return False
            (job, work), self._runner = self._queue.popleft(), threading.get_ident()
        error = None
        try:
            job()
        except BaseException as raised:
            error = raised
        # First, since a future's callback may make a call and wait for it.
        self._release()
        work.finish(error)
        return True

    def close(self) -> None:
        """Takes no more, and waits for the rest, each of which has a timeout."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(self._is_idle)
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()


class Courier:
    """Sends and receives, which progress whether or not anyone waits. A GPU's tensors go through the host."""

    def __init__(self, mailbox: _native.Mailbox) -> None:
        self._mailbox = mailbox
        self._lock = threading.Condition()
        self._stream: torch.cuda.Stream | None = None
        self._tickets = count()
        # For each ticket: its work, the memory that it lends, and the tensor that a receive must fill.
        self._posted: dict[int, tuple[Work, Tensor, Tensor | None]] = {}
        # It has no traceback, whose frames would hold the group in a cycle through C++ that is never collected.
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None

    def post(self, work: Work, tensor: Tensor, is_send: bool, peer: int | None, tag: int, timeout: timedelta) -> None:
        if is_send:
            lent = readable(tensor).cpu()
        else:
            lent = writable(tensor) if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if tensor.is_cuda:
            # The copy back is on another stream, and must not overtake the tensor's earlier uses.
            torch.cuda.current_stream(tensor.device).synchronize()
        with self._lock:
            if self._error is not None:
                raise copy.copy(self._error)
            ticket = next(self._tickets)
            self._mailbox.post(ticket, is_send, peer, tag, (*span(lent), str(tensor.dtype)), timeout)
            self._posted[ticket] = (work, lent, None if is_send else tensor)
            work.start_clock = partial(self._mailbox.heed, ticket)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="roundel-sends", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        try:
            while True:
                for ticket, outcome in self._mailbox.progress():
                    self._finish(ticket, outcome)
        except BaseException as error:
            with self._lock:
                self._error, unfinished = copy.copy(error), list(self._posted.values())
                self._posted.clear()
                self._lock.notify_all()
            for work, _, _ in unfinished:
                work.finish(error)

    def _finish(self, ticket: int, outcome: int | Exception) -> None:
        with self._lock:
            work, lent, target = self._posted.pop(ticket)
            self._lock.notify_all()
        if target is not None and target.is_cuda:
            # On the default stream, the copy could wait for a collective that needs this thread's next message.
            if self._stream is None or self._stream.device != target.device:
                self._stream = torch.cuda.Stream(target.device)
            with torch.cuda.stream(self._stream):
                self._deliver(work, lent, target, outcome)
        else:
            self._deliver(work, lent, target, outcome)

    @staticmethod
    def _deliver(work: Work, lent: Tensor, target: Tensor | None, outcome: int | Exception) -> None:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if target is not None:
                store(target, lent)
        except Exception as error:
            work.finish(error)
        else:
            work.finish(sender=outcome)

    def abort(self) -> None:
        self._mailbox.abort()

    def close(self, seconds: float) -> None:
        """Gives the sends so long, and fails what has not ended."""

        def has_no_sends() -> bool:
            return all(target is not None for _, _, target in self._posted.values())

        with self._lock:
            for work, _, target in self._posted.values():
                if target is None:
                    work.heed()
            _clock.wait_for(lambda longest: self._lock.wait_for(has_no_sends, longest), seconds)
        self._mailbox.close()
        with self._lock:
            thread, self._error = self._thread, self._error or RoundelError("the process group is destroyed", "Aborted")
        if thread is None:
            self._serve()
        elif thread is not threading.current_thread():
            thread.join()
