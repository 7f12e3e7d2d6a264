"""Measures the share of mechanically changed kernels that the quick profile catches.

    python benchmarks/mutations.py [--plugin P]... [--every N] [--seed S]

Each op's right kernel is changed in the ways of `mutants.py`, in its first dtype. A mutant is
caught if a check of shapes, values or gradients fails, and the unchanged kernel does not fail it in
the same way.

It gives two figures: of all mutants, and without those for which `equivalents.py` has a reason why
they compute the same as the kernel. It writes them into docs/performance.md.
"""

import argparse
import collections
import functools
import multiprocessing
import sys
import textwrap
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass

from equivalents import why_equivalent
from harness import PAGE, replace_figures
from mutants import Function, Mutant, mutants

import opdock
from opdock import Kernel, Registry
from opdock_conformance.examiner import Examiner
from opdock_conformance.messages import Assignment, Setup
from opdock_conformance.options import Options, selects_check
from opdock_conformance.results import Task
from opdock_conformance.subject import devices

PLUGINS = ("lstm", "optimizers", "cudnn", "standard")
ANY_FAILURE = opdock.ExpectedFailure(
    "*", "*", "*", "A mutant's failure need not be shrunk.", strict=False
)
CHECKS = ("shapes$", "values", "gradients", "state.steps")
"""The eager checks of results."""


@dataclass(frozen=True)
class Outcome:
    op: str
    kind: str
    name: str
    is_caught: bool
    equivalent_because: str | None


class Switch:
    """A plugin with one kernel for each op, whose function can be exchanged."""

    def __init__(self, bases: list[Kernel]) -> None:
        self.current = bases[0].fn
        self._bases = bases

    @opdock.hookimpl
    def opdock_kernels(self) -> list[Kernel]:
        return [
            Kernel(base.op, self._run, name="mutant", dtypes=base.dtypes) for base in self._bases
        ]

    def _run(self, **call: object) -> object:
        # Compiling for each new shape would take most of the time.
        with opdock.without_xla():
            return self.current(**call)


def measure(plugins: list[str], every: int, seed: int) -> tuple[list[Outcome], list[str]]:
    """The outcomes for every `every`th op of the plugins, and the ops that ended the worker.

    A mutant can give one of TensorFlow's kernels arguments that crash it.
    """
    ops = [k.op_name for plugin in plugins for k in _right_kernels(plugin)[seed % every :: every]]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    outcomes, crashed = [], []
    while ops:
        with ProcessPoolExecutor(1, context) as worker:
            try:
                while ops:
                    print(ops[0], end=" ", file=sys.stderr, flush=True)
                    outcomes += worker.submit(_measure_op, ops[0], seed).result()
                    del ops[0]
            except BrokenProcessPool:
                crashed.append(ops.pop(0))
    return outcomes, crashed


def _measure_op(op: str, seed: int) -> list[Outcome]:
    bases, switch, registry = _worker_state()
    base, setup = bases[op], Setup(Options(seed=seed), (ANY_FAILURE,))
    tasks = _tasks(registry, base)
    subject = Examiner(registry, setup).subjects.of_task(tasks[0].changed(kernel=base.name))

    def failure(task: Task, function: Function) -> str | None:
        switch.current = function
        # A new examiner, since one remembers the results that its checks share.
        result = Examiner(registry, setup).judge(Assignment(task)).result
        return result.message if result.failure else None

    of_base = functools.cache(lambda number: failure(tasks[number], base.fn))
    outcomes = []
    for mutant in mutants(subject):
        messages = ((number, failure(tasks[number], mutant)) for number in _in_order(tasks, mutant))
        is_caught = any(message and message != of_base(number) for number, message in messages)
        reason = None if is_caught else why_equivalent(registry.spec(op), mutant)
        outcomes.append(Outcome(op, mutant.kind, mutant.name, is_caught, reason))
    return outcomes


@functools.cache
def _worker_state() -> tuple[dict[str, Kernel], Switch, Registry]:
    devices.configure()
    bases = {kernel.op_name: kernel for plugin in PLUGINS for kernel in _right_kernels(plugin)}
    switch = Switch(list(bases.values()))
    return bases, switch, Registry([*opdock.installed_plugins(), switch])


def _right_kernels(plugin: str) -> list[Kernel]:
    """The portable kernel of each declared op, and TensorFlow's own of each op by name."""
    registry = opdock.default_registry()
    declared = [op.schema.name for op in registry.ops(plugin)]
    named = [op for op, (owner, _) in registry.named_specs().items() if owner.name == plugin]
    return [
        *(registry.resolve(op, name="portable") for op in declared),
        *(registry.resolve(op, name="native") for op in named),
    ]


def _tasks(registry: Registry, base: Kernel) -> list[Task]:
    """Those of `CHECKS` in the first dtype, as tasks of the mutant."""
    options = Options(op=base.op_name, kernel=base.name, device="cpu")
    planned = Examiner(registry, Setup(options)).plan().tasks
    return [
        task.changed(kernel="mutant")
        for task in planned
        if (task.dtype, task.types) == (planned[0].dtype, planned[0].types)
        if any(selects_check(pattern, task.check) for pattern in CHECKS)
        # Some of TensorFlow's kernels crash on empty tensors, and the op would go unmeasured.
        if not task.check.endswith(".empty")
    ]


def _in_order(tasks: list[Task], mutant: Mutant) -> list[int]:
    """The tasks' numbers. The check that is likeliest to catch it is first, which saves time."""
    likeliest = {"scale gradient": "gradients", "spoil a tail": "values.sizes"}.get(mutant.kind, "")
    return sorted(range(len(tasks)), key=lambda at: not tasks[at].check.startswith(likeliest))


def report(outcomes: list[Outcome], crashed: list[str]) -> str:
    judged = [outcome for outcome in outcomes if not outcome.equivalent_because]
    lines = []
    for kind, count in collections.Counter(outcome.kind for outcome in judged).items():
        caught = sum(outcome.is_caught for outcome in judged if outcome.kind == kind)
        lines.append(f"{kind}: {caught} of {count}")
    lines += [f"survivor: {o.op}: {o.name}" for o in judged if not o.is_caught]
    lines += [f"not measured, since a mutant crashed the process: {op}" for op in crashed]
    reasons = collections.Counter(filter(None, (o.equivalent_because for o in outcomes)))
    lines += [f"equivalent: {count} since {reason}" for reason, count in reasons.items()]
    caught, not_excused, ops = _totals(outcomes)
    for which, count in (("all", len(outcomes)), ("not excused", not_excused)):
        lines.append(f"caught of {which}: {caught} of {count} ({caught / count:.1%})")
    return "\n".join([*lines, f"ops: {ops}"])


def summary(outcomes: list[Outcome], options: str) -> str:
    caught, not_excused, ops = _totals(outcomes)
    text = (
        f"In {ops} ops, the kit caught **{caught} of all {len(outcomes)} mutants "
        f"({caught / len(outcomes):.1%}), and {caught} of the {not_excused} that are not excused "
        f"({caught / not_excused:.1%})**."
    )
    return textwrap.fill(text, 100) + (f"\nThe options were `{options}`." if options else "")


def _totals(outcomes: list[Outcome]) -> tuple[int, int, int]:
    """How many mutants were caught, how many are not excused, and in how many ops."""
    judged = [outcome for outcome in outcomes if not outcome.equivalent_because]
    return sum(outcome.is_caught for outcome in judged), len(judged), len({o.op for o in outcomes})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugin", action="append", choices=PLUGINS)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth op")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    outcomes, crashed = measure(arguments.plugin or list(PLUGINS), arguments.every, arguments.seed)
    print(report(outcomes, crashed))
    replace_figures(PAGE, "mutants", summary(outcomes, " ".join(sys.argv[1:])))
