"""Runs one case again, as failure scripts do. Stored scripts fix these functions' keywords."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import opdock
from opdock import Registry
from opdock.extend.testing import Request
from opdock_conformance.errors import UsageError
from opdock_conformance.messages import Assignment, Setup
from opdock_conformance.options import Options, Profile
from opdock_conformance.results import BAD, DeclaredTolerance, Task
from opdock_conformance.sampling.cases import Case
from opdock_conformance.scripts import input_files

if TYPE_CHECKING:
    from opdock_conformance.examiner import Examiner

# What the scripts of releases 0.1 and 0.2 call the kinds of values that have other names now.
_STORED_KINDS = {
    **dict.fromkeys(("regular", "lowest", "highest"), "ordinary"),
    **dict.fromkeys(("nan", "inf"), "special"),
    "saturating": "large",
    "zero_state": "zeros",
}


def reproduce(
    *,
    op: str,
    kernel: str,
    check: str,
    dtype: str,
    device: str,
    seed: int,
    profile: Profile = "quick",
    types: Mapping[str, str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | Path | None = None,
    scenario: str | None = None,
    tolerance: tuple[float, float] | None = None,
    plugins: Sequence[object] | None = None,
    earlier: Sequence[tuple[str, str, Mapping[str, str]]] | None = None,
    run_seed: int = 0,
    details: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    flavor: str = "ordinary",
    filled: Mapping[str, float] | None = None,
) -> None:
    """Run one case in this process, where a debugger can follow. Failure scripts call it.

    `inputs` are arrays by name, or their `.npz` file. With none, they are drawn from the seed.
    If the case passes alone, its failure depended on earlier calls. Then `earlier`, the checks that
    ran before it with their dtypes, runs again from `run_seed`, and after them the whole check.
    `details`, `sizes`, `flavor` and `filled` hold what only the kit reads.
    """
    from opdock_conformance.subject import devices  # Deferred: this import loads TensorFlow.

    tolerances = [(op, dtype, *tolerance)] if tolerance else []
    examiner = _examiner(plugins, Options(profile=profile, seed=run_seed), tolerances)
    backend, device = devices.find(device, examiner.subjects.registry)
    names: dict[str, Any] = {
        "op": op,
        "kernel": kernel,
        "backend": backend.name,
        "dtype": dtype,
        "check": check,
    }
    task = Task(id="", plugin="", device=device, types=dict(types or {}), **names)
    subject = examiner.subjects.of_task(task)

    details = dict(details or {})
    is_elementwise, mistake = details.pop("elementwise", False), details.pop("mistake", None)
    checksum = details.pop("checksum", None)
    if isinstance(inputs, Path):
        inputs = dict.fromkeys(subject.schema.optional_inputs) | input_files.load(inputs)
    given = Case(Request(seed), attrs or {}, inputs or {}, None, is_elementwise, mistake, scenario)
    stored = {"attrs": given.with_dtypes(subject.schema), "filled": filled or {}}
    request = _request(seed, stored, sizes or {}, flavor, details)
    case = replace(given, request=request)
    if inputs is None and scenario is None:
        case = subject.sampler.valid_case(request)
        if case.arrays and checksum != input_files.checksum(case):
            print("This script holds only a seed, so its values are new.", file=sys.stderr)

    examiner.exam_of(task).run(case)
    if earlier is not None:
        for name, its_dtype, its_types in earlier:
            with contextlib.suppress(Exception):  # Their own scripts show their failures.
                _run_whole(examiner, task.changed(check=name, dtype=its_dtype, types=its_types))
        _run_whole(examiner, task)


def reproduce_node(
    *,
    model: str,
    node: str,
    kernel: str,
    device: str,
    inputs: Mapping[str, Any] | Sequence[str] = (),
    seed: int = 0,
    tolerances: Sequence[tuple[str, str, float, float]] = (),
    plugins: Sequence[object] | None = None,
) -> None:
    """Run the model up to this node, and test the node. The scripts of release 0.2 call it.

    It raises `AssertionError` if the kernel is wrong, and `UnsupportedError` if it lacks the node.
    """
    # Deferred: these imports load TensorFlow.
    from opdock.extend.models import node_calls
    from opdock_conformance.model.node_exam import NodeExam, distinctly_named
    from opdock_conformance.subject import devices

    subjects = _examiner(plugins, Options(seed=seed), tolerances).subjects
    calls = distinctly_named(node_calls(model, inputs, seed, subjects.registry))
    call = next((call for call in calls if call.node == node and not call.obstacle), None)
    if call is None:
        raise UsageError(f"{model} has no node {node!r} that can be tested")
    NodeExam(subjects, call, kernel, devices.find(device, subjects.registry)[1]).run()


def run_on(
    kernel: str,
    function: Any,
    inputs: Sequence[Any],
    device: str = "/CPU:0",
    plugins: Sequence[object] | None = None,
) -> Sequence[Any]:
    """Convert a `tf.function` with an input signature for a runtime, and return its outputs.

    The script of a model's failing piece calls it if the runtime has no `script` of its own.
    """
    from opdock_conformance.model.script import run_function  # Deferred: it loads TensorFlow.

    registry = _examiner(plugins, Options(), ()).subjects.registry
    return run_function(registry, kernel, device, function, inputs)


def _examiner(
    plugins: Sequence[object] | None,
    options: Options,
    tolerances: Sequence[tuple[str, str, float, float]],
) -> "Examiner":
    from opdock_conformance.examiner import Examiner
    from opdock_conformance.subject import devices

    if isinstance(plugins, str):
        raise UsageError(
            "a report does not hold the kernel that failed. Run the kit again with scripts=FOLDER, "
            "or set `plugins` in this script to a list of the plugins that have it"
        )
    devices.configure()
    registry = opdock.default_registry() if plugins is None else Registry(plugins)
    declared = tuple(DeclaredTolerance(*tolerance) for tolerance in tolerances)
    return Examiner(registry, Setup(options, tolerances=declared))


def _request(
    seed: int,
    fields: dict[str, Any],
    sizes: Mapping[str, int],
    flavor: str,
    details: dict[str, Any],
) -> Request:
    """`details` has a request's fields. Earlier releases wrote `sizes`, `flavor` and a `target`."""
    named = dict(sizes)
    fields |= {
        "values": _STORED_KINDS.get(flavor, flavor),
        "other_sizes": named.pop("others", None),
    }
    fields["max_rank"] = named.pop("rank", Request.max_rank)
    fields["sizes"] = {int(key) if key.isdigit() else key: size for key, size in named.items()}
    if target := details.pop("target", None):
        fields |= {"targets": (target,), "planted": float(flavor)}
    return Request(seed, **{**fields, **details})


def _run_whole(examiner: "Examiner", task: Task) -> None:
    result = examiner.judge(Assignment(task)).result
    if result.status in BAD:
        raise AssertionError(f"after earlier calls, {result.message}")
