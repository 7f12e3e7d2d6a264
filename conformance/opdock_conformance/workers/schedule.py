"""Decides which worker gets which task."""

import collections
from collections.abc import Sequence

from opdock_conformance.messages import Assignment
from opdock_conformance.results import CHAIN_CHECK

_COST_OF_TRACING = 5


class Schedule:
    """Keeps a kernel's tasks with one worker, where they share traces, until another is idle."""

    def __init__(self, assignments: Sequence[Assignment], workers: int) -> None:
        groups = collections.defaultdict(list)
        self._alone = collections.deque(each for each in assignments if each.task.runs_alone)
        for assignment in assignments:
            if not assignment.task.runs_alone:
                groups[assignment.task.op, assignment.task.kernel].append(assignment)
        # A long group at the end would keep one worker busy alone.
        longest_first = sorted(groups.values(), key=_cost, reverse=True)
        self._waiting = collections.deque(_one_of_each_kind_first(longest_first))
        self._queues: list[list[Assignment]] = [[] for _ in range(workers)]

    def next_for(self, worker: int, others_are_busy: bool = False) -> Assignment | None:
        queue = self._queues[worker]
        if not queue:
            queue += self._waiting.popleft() if self._waiting else self._take_from_busiest()
        if queue:
            return queue.pop(0)
        return self._alone.popleft() if self._alone and not others_are_busy else None

    def _take_from_busiest(self) -> list[Assignment]:
        """The later half of the longest queue, cut between dtypes or else between families."""
        queue = max(self._queues, key=_cost)
        tasks = [assignment.task for assignment in queue]
        places = range(1, len(tasks))
        cuts = [i for i in places if tasks[i - 1].dtype != tasks[i].dtype]
        cuts = cuts or [i for i in places if tasks[i - 1].family != tasks[i].family]
        cuts = cuts or [i for i in places if tasks[i].check == CHAIN_CHECK]  # They share nothing.
        if not cuts:
            return []
        cut = min(cuts, key=lambda i: abs(2 * i - len(tasks)))
        taken, queue[cut:] = queue[cut:], []
        return taken


def _one_of_each_kind_first(groups: list[list[Assignment]]) -> list[list[Assignment]]:
    """A plugin's kernels of one name may share compiled code, which only the first need compile."""
    firsts: list[list[Assignment]] = []
    others: list[list[Assignment]] = []
    kinds = set()
    for group in groups:
        kind = group[0].task.plugin, group[0].task.kernel
        (others if kind in kinds else firsts).append(group)
        kinds.add(kind)
    return firsts + others


def _cost(assignments: Sequence[Assignment]) -> int:
    return sum(_COST_OF_TRACING if a.task.family == "modes" else 1 for a in assignments)
