"""Wait for the network in a way that Ctrl-C, a failure elsewhere in the load, or silence can end."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures

from loader.collector import running_gc
from loader.storage.files import STOP

_POLL_SECONDS = 0.1


class Stopped(BaseException):
    """Ends a thread whose result is no longer wanted."""


class Silence(TimeoutError):
    """The server has sent nothing for too long."""


class Watch:
    """Waits for one request for as long as bytes keep coming."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self.heard()

    def heard(self) -> None:
        self._deadline = time.monotonic() + self._limit

    def until(self, wait: Callable[[float], object]) -> None:
        """``wait`` takes the most seconds to wait for, and says whether the wait is over."""
        self.heard()
        pause(0)
        while not wait(_POLL_SECONDS):
            pause(0)
            if time.monotonic() > self._deadline:
                raise Silence

    def result[T](self, future: futures.Future[T]) -> T:
        try:
            self.until(lambda seconds: futures.wait([future], seconds).done)
            return future.result()
        finally:
            future.cancel()

    def call[T](self, blocking: Callable[[], T]) -> T:
        """A client that blocks cannot be interrupted, so it gets a thread that can be left behind."""
        future: futures.Future[T] = futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(blocking())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="loader-call", daemon=True).start()
        return self.result(future)


def pause(seconds: float) -> None:
    stop = STOP.get()
    if stop and (stop.wait(seconds) if seconds else stop.is_set()):
        raise Stopped
    if not stop and seconds:
        time.sleep(seconds)


def in_parallel[T, R](work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The first failure stops the rest."""
    stop = threading.Event()
    with running_gc():
        if len(items) < 2:
            return [work(item) for item in items]
        with futures.ThreadPoolExecutor(threads, "loader-transfer", STOP.set, (stop,)) as pool:
            try:
                started = [pool.submit(work, item) for item in items]
                pending = set(started)
                while pending:
                    pause(0)
                    done, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                return [future.result() for future in started]
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
