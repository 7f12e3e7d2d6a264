"""Hands tasks to workers, and turns a worker's death into a result."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

from opdock import OpdockError
from opdock.extend import usable_cores
from opdock_conformance.errors import UsageError
from opdock_conformance.messages import Assignment, Crash, Evidence, Plan, PlanRequest, Setup
from opdock_conformance.results import Result
from opdock_conformance.workers import launcher
from opdock_conformance.workers.process import POLL_SECONDS, Worker, WorkerLost
from opdock_conformance.workers.schedule import Schedule

MAX_DEFAULT_JOBS = 8


@dataclass
class _Job:
    """A task that a worker is busy with."""

    assignment: Assignment
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 3)


class Pool:
    """Workers are known by their number, and start when they are first needed."""

    def __init__(self, setup: Setup, pickled_plugins: bytes | None) -> None:
        self._setup, self._pickled_plugins = setup, pickled_plugins
        self._size = setup.options.jobs or min(usable_cores(), MAX_DEFAULT_JOBS)
        self._launcher = launcher.acquire(setup.options.start_method, setup.is_timed)
        self._workers: dict[int, Worker] = {}
        self._is_closed = False

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            for number in list(self._workers):
                self._dismiss(number)
        finally:
            launcher.release(self._launcher)

    def plan(self) -> Plan:
        if self._launcher.start_method == "spawn":  # Let them all import TensorFlow at once.
            for number in range(self._size):
                self._worker(number)
        try:
            plan: Plan = self.ask(PlanRequest())
        except WorkerLost as lost:
            step = "running the model" if self._setup.options.model else "loading the plugins"
            raise UsageError(f"{step} failed: {lost}") from None
        return plan

    def ask(self, request: object) -> Any:
        """The first worker's answer. Raises `WorkerLost`, or the `OpdockError` that it met."""
        try:
            answer = self._worker(0).ask(request)
        except WorkerLost:
            self._dismiss(0)
            raise
        if isinstance(answer, OpdockError):
            raise answer
        return answer

    def run(self, assignments: Sequence[Assignment]) -> Iterator[Evidence]:
        """Evidence for each assignment, in the order in which they end."""
        schedule = Schedule(assignments, self._size)
        jobs: dict[int, _Job] = {}

        def start_next(number: int) -> None:
            if assignment := schedule.next_for(number, others_are_busy=bool(jobs)):
                self._worker(number).send(assignment)
                jobs[number] = _Job(assignment)

        for number in range(self._size):
            start_next(number)
        try:
            while jobs:
                ready = wait([self._workers[number].connection for number in jobs], POLL_SECONDS)
                for number, job in list(jobs.items()):
                    evidence = self._follow(number, job, self._workers[number].connection in ready)
                    if evidence:
                        del jobs[number]
                        start_next(number)
                        yield evidence
        finally:
            for number in jobs:  # Their answers would be taken for those of a later call.
                self._dismiss(number)

    def _follow(self, number: int, job: _Job, has_message: bool) -> Evidence | None:
        """Take a worker's answer or check its health. Gives the evidence of a job's end."""
        worker = self._workers[number]
        try:
            if not has_message:
                worker.enforce_limits()
                return None
            evidence: Evidence = worker.receive()
        except WorkerLost as lost:
            self._dismiss(number)
            return self._after_crash(number, job, lost)

        if evidence.spoils_worker or worker.has_grown():
            self._dismiss(number)
        if job.assignment.crashes:  # This worker knows nothing of the time that the lost ones took.
            return replace(evidence, result=evidence.result.changed(seconds=job.seconds))
        return evidence

    def _after_crash(self, number: int, job: _Job, lost: WorkerLost) -> Evidence | None:
        """The evidence of a crash, or None if a new worker is to say whether it was expected."""
        assignment, progress, message = job.assignment, lost.progress, str(lost)
        seconds = job.seconds
        if progress.unshrunk:
            failed = progress.unshrunk.result
            both = f"{failed.message}\nIt is not shrunk, since a smaller case crashed: {message}"
            return replace(progress.unshrunk, result=failed.changed(message=both, seconds=seconds))
        # A kernel that accepts a mistake may damage the heap, and the next code to use that dies.
        is_after_a_mistake = progress.case is not None and progress.case.mistake is not None
        if lost.was_in_the_reference and (lost.passed_a_limit or not is_after_a_mistake):
            message = f"in the reference, and not in the kernel, {message}"
            failed = Result.of(assignment.task, "failed", message, kit_error=True, seconds=seconds)
            return Evidence(failed, progress.case)
        # After a crash between two cases no case runs, so this worker died of judging alone.
        if any(crash.number is None for crash in assignment.crashes):
            crashed = Result.of(
                assignment.task, "crashed", message, failure="crash", seconds=seconds
            )
            return Evidence(crashed)
        crash = Crash(
            message, progress.number, progress.case, lost.was_in_the_graph, lost.passed_a_limit
        )
        job.assignment = replace(assignment, crashes=(*assignment.crashes, crash))
        self._worker(number).send(job.assignment)
        return None

    def _worker(self, number: int) -> Worker:
        if number not in self._workers:
            if not self._launcher.is_usable:  # The system may kill it when memory is short.
                lost = self._launcher
                self._launcher = launcher.acquire(lost.start_method, self._setup.is_timed)
                lost.close()
            self._workers[number] = Worker(self._launcher, self._pickled_plugins, self._setup)
        return self._workers[number]

    def _dismiss(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            worker.close()
