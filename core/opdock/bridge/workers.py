"""The Python threads that run nodes for TensorFlow's own threads, which must never wait.

Not a ThreadPoolExecutor: that refuses work once the main thread has ended, and has no delays.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A kernel may wait for a function with more bridged nodes in it, so there is a thread for each.
MOST_THREADS = 256

_POLL_SECONDS = 0.01
_QUIET_SECONDS = 0.1
_MOST_SECONDS_TO_CLOSE = 5.0


class Workers:
    def __init__(self) -> None:
        self.is_closed = False
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._threads = self._idle = 0
        self._busy: set[object] = set()
        self._last_busy = float("-inf")

    def submit(self, job: Callable[[], None], delay: float = 0.0) -> None:
        """Run a job, which must not raise, once `delay` seconds have passed."""
        with self._lock:
            if len(self._queue) >= self._idle and self._threads < MOST_THREADS:
                threading.Thread(target=self._work, name="opdock", daemon=True).start()
                self._threads += 1
                self._idle += 1
            heapq.heappush(self._queue, (time.monotonic() + delay, next(self._order), job))
            self._changed.notify()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """`close` waits for what runs inside."""
        self._busy.add(token := object())
        try:
            yield
        finally:
            self._last_busy = time.monotonic()
            self._busy.discard(token)

    def close(self) -> None:
        """Wait until no more jobs come: a thread that wakes while Python ends may abort it."""
        self.is_closed = True
        deadline = time.monotonic() + _MOST_SECONDS_TO_CLOSE
        while (now := time.monotonic()) < deadline and (
            self._busy or self._queue or now < self._last_busy + _QUIET_SECONDS
        ):
            time.sleep(_POLL_SECONDS)

    def _work(self) -> None:
        while True:
            job = self._next()
            with self.busy():
                job()
            del job
            with self._lock:
                self._idle += 1

    def _next(self) -> Callable[[], None]:
        with self._lock:
            while not self._queue or self._queue[0][0] > time.monotonic():
                self._changed.wait(self._queue[0][0] - time.monotonic() if self._queue else None)
            self._idle -= 1
            job = heapq.heappop(self._queue)[-1]
            if self._queue:
                self._changed.notify()  # Another thread must watch for the next delay's end.
            return job
