"""Runs one task: draws its cases, and shrinks the first that fails."""

import re
from collections.abc import Callable

import tensorflow as tf

from opdock import Kernel, Registry, SchemaError
from opdock_conformance.assignment import Assignment, Evidence, Progress
from opdock_conformance.checks import probes_for
from opdock_conformance.checks.probe import Probe, Skip
from opdock_conformance.compare import Failure
from opdock_conformance.options import Options
from opdock_conformance.results import Result, Task
from opdock_conformance.sampling.cases import Case, draw
from opdock_conformance.sampling.recipes import Recipe, Recipes
from opdock_conformance.sampling.shrink import shrink
from opdock_conformance.subject import Subject

MAX_MESSAGE = 1500
_OUT_OF_MEMORY = (MemoryError, tf.errors.ResourceExhaustedError)


class Judge:
    """`announce` hears of each case before it runs, so that a crash can be pinned on it."""

    def __init__(self, registry: Registry, options: Options, announce: Callable[[Progress], None]):
        self._registry, self._options, self._announce = registry, options, announce
        self._subject: Subject | None = None

    def judge(self, assignment: Assignment) -> Evidence:
        task, shrinks = assignment.task, not assignment.expected
        subject = self._subject_of(task)
        probe = probes_for(subject)[task.check]
        tolerance = subject.kernel.tolerances.get(task.dtype)
        try:
            count, found = self._search(subject, probe, shrinks)
        except Skip as reason:
            return Evidence(Result.of(task, "skipped", str(reason)))
        if found is None:
            result = Result.of(task, "passed", cases=count, declared_tolerance=tolerance)
            if count == 0 and probe.may_be_empty:
                result = Result.of(task, "skipped", "the op allows none of this check's cases")
            return Evidence(result, exercised=subject.exercised)
        case, error = found
        result = Result.of(
            task,
            "crashed" if isinstance(error, _OUT_OF_MEMORY) else "failed",
            describe(error),
            cases=count,
            declared_tolerance=tolerance,
        )
        worst = error.worst if isinstance(error, Failure) else None
        return Evidence(result, case, worst, subject.exercised)

    def _subject_of(self, task: Task) -> Subject:
        kernel = find_kernel(self._registry, task.op, task.kernel, task.backend, task.dtype)
        last = self._subject
        if not last or (last.kernel, last.dtype, last.device) != (kernel, task.dtype, task.device):
            last = Subject(self._registry, kernel, task.dtype, task.device or "", self._options)
        self._subject = last
        return last

    def _search(
        self, subject: Subject, probe: Probe, shrinks: bool
    ) -> tuple[int, tuple[Case, BaseException] | None]:
        """The number of valid cases that ran, and the one that failed."""
        # The outputs of one op share their gradients' cases.
        purpose = "gradients" if probe.id.startswith("gradients.") else probe.id
        count, refusal = 0, None
        for recipe in probe.recipes(subject, Recipes(subject, purpose)):
            try:
                found = self._attempt(subject, probe, recipe)
            except SchemaError as error:
                refusal = refusal or (Case(recipe), Failure(f"no valid case was drawn: {error}"))
                continue
            count += 1
            if found and shrinks and not isinstance(found[1], _OUT_OF_MEMORY):
                found = self._shrink(subject, probe, recipe, found)
            if found or count == probe.limit(subject):
                return count, found
        return count, None if count or probe.may_be_empty else refusal

    def _shrink(
        self, subject: Subject, probe: Probe, recipe: Recipe, found: tuple[Case, BaseException]
    ) -> tuple[Case, BaseException]:
        def fails_alike(smaller: Recipe) -> tuple[Case, BaseException] | None:
            try:
                again = self._attempt(subject, probe, smaller)
            except SchemaError:
                return None
            return again if again and type(again[1]) is type(found[1]) else None

        return shrink(subject.schema, recipe, found, fails_alike)

    def _attempt(
        self, subject: Subject, probe: Probe, recipe: Recipe
    ) -> tuple[Case, BaseException] | None:
        """Raises `SchemaError` if the recipe makes no valid call."""
        case = Case(recipe)
        try:
            self._announce(Progress(None, case))  # Drawing may run a kernel too.
            case = draw(subject, recipe)
        except SchemaError:
            raise
        except Exception as error:
            return case, Failure(f"drawing the case raised {describe(error)}")
        self._announce(Progress(None, case))
        if recipe.script is None:
            subject.note(case.with_dtypes(subject.schema))
        try:
            probe.run(subject, case)
        except Skip:
            raise
        except (Exception, SystemExit) as error:
            return case, error
        return None


def find_kernel(registry: Registry, op: str, name: str, backend: str, dtype: str) -> Kernel:
    has_t = "T" in registry.op(op).schema.attributes
    return registry.resolve(op, backend, dtype if has_t else None, name=name)


def describe(error: BaseException) -> str:
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    if isinstance(error, tf.errors.OpError):  # Leave out the Python stack of each node.
        text = re.sub(r"(?s)Graph execution error:.*\n\n(?=\S)", "", text)
    # Numbers that TensorFlow makes up differ from run to run.
    text = re.sub(r"(__\w*?(?:inference|forward|backward)\S*?)_\d+\b", r"\1", text).strip()
    if not isinstance(error, Failure):
        text = f"{type(error).__name__}: {text}"
    return (
        text
        if len(text) <= MAX_MESSAGE
        else f"{text[: MAX_MESSAGE // 2]} ... {text[-MAX_MESSAGE // 2 :]}"
    )
