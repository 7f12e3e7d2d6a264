"""Hands tasks to workers, and turns a worker's death into a result."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from opdock import OpdockError
from opdock_conformance.assignment import Evidence
from opdock_conformance.options import Options
from opdock_conformance.results import Plan, Result, Task, UsageError
from opdock_conformance.sampling.cases import Case
from opdock_conformance.workers.process import ForkServer, Worker

POLL_SECONDS = 0.1


@dataclass
class _Seat:
    """A worker, with the tasks that it has taken; it is busy with the first."""

    worker: Worker | None = None
    tasks: collections.deque[Task] = field(default_factory=collections.deque)
    case: Case | None = None


class Pool:
    def __init__(self, options: Options, pickled_plugins: bytes | None, jobs: int) -> None:
        self._options, self._pickled_plugins = options, pickled_plugins
        self._server = ForkServer()
        self._seats = [_Seat() for _ in range(jobs)]

    def close(self) -> None:
        self._server.close()
        for seat in self._seats:
            if seat.worker:
                seat.worker.close()

    def plan(self) -> Plan:
        worker = self._worker(self._seats[0])
        worker.send(None)
        while not worker.connection.poll(POLL_SECONDS):
            if cause := worker.overrun():
                raise UsageError(f"loading the plugins failed: {cause}")
        try:
            answer: Plan | OpdockError = worker.receive()
        except EOFError:
            raise UsageError(f"loading the plugins failed: {worker.end()}") from None
        if isinstance(answer, OpdockError):
            raise answer
        return answer

    def run(self, tasks: Sequence[Task], shrinks: Callable[[Task], bool]) -> Iterator[Evidence]:
        """Evidence for each task, in the order in which they end."""
        # One kernel's tasks of one family share traces and differences, so one worker takes them.
        groups = itertools.groupby(tasks, key=lambda t: (t.op, t.kernel, t.dtype, t.family))
        # The modes take longest, and at the end they would keep one worker busy alone.
        longest_first = sorted((list(g) for _, g in groups), key=lambda g: g[0].family != "modes")
        waiting = collections.deque(longest_first)

        def advance(seat: _Seat) -> None:
            if not seat.tasks and waiting:
                seat.tasks.extend(waiting.popleft())
            if seat.tasks:
                seat.case = None
                self._worker(seat).send((seat.tasks[0], shrinks(seat.tasks[0])))

        for seat in self._seats:
            advance(seat)
        while busy := [seat for seat in self._seats if seat.tasks]:
            ready = wait([self._worker(seat).connection for seat in busy], POLL_SECONDS)
            for seat in busy:
                if evidence := self._hear(seat, self._worker(seat).connection in ready):
                    seat.tasks.popleft()
                    advance(seat)
                    yield evidence

    def _hear(self, seat: _Seat, has_spoken: bool) -> Evidence | None:
        worker, task = self._worker(seat), seat.tasks[0]
        if not has_spoken:
            cause = worker.overrun()
            return self._crash(seat, cause) if cause else None
        try:
            message = worker.receive()
        except EOFError:
            return self._crash(seat, None)
        if isinstance(message, Case):
            seat.case = message
            return None
        if isinstance(message, OpdockError):
            return Evidence(Result.of(task, "failed", str(message)))
        evidence: Evidence = message
        return evidence

    def _crash(self, seat: _Seat, cause: str | None) -> Evidence:
        message, seat.worker = self._worker(seat).end(cause), None
        return Evidence(Result.of(seat.tasks[0], "crashed", message), seat.case)

    def _worker(self, seat: _Seat) -> Worker:
        if seat.worker is None:
            seat.worker = Worker(self._server, self._pickled_plugins, self._options)
        return seat.worker
