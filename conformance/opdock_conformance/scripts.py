"""Turns a failing case into its detail, with a script that runs it again."""

import base64
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from opdock.extend.testing import numbers
from opdock_conformance import environment
from opdock_conformance.assignment import Evidence
from opdock_conformance.options import ModelOptions, Options
from opdock_conformance.results import Detail, Result
from opdock_conformance.sampling.cases import Case

MAX_LITERAL_ELEMENTS = 5000
"""Past this, the script draws its inputs from their sizes and seed."""


def with_detail(evidence: Evidence, options: Options, pickled_plugins: bytes | None) -> Result:
    result, case = evidence.result, evidence.case
    if case is None:
        return result
    detail = Detail(
        attrs={name: f"{value!r:.200}" for name, value in case.attrs.items()},
        shapes={name: _shape(value) for name, value in case.inputs.items()},
        worst=evidence.worst,
        script=(
            _node_script(result, options.model, options, pickled_plugins)
            if options.model
            else _script(evidence, case, options, pickled_plugins)
        ),
    )
    return result.changed(detail=detail)


def _script(evidence: Evidence, case: Case, options: Options, pickled_plugins: bytes | None) -> str:
    result = evidence.result
    named = ("op", "kernel", "check", "dtype", "device")
    arguments = {name: repr(getattr(result, name)) for name in named}
    arguments |= {"profile": repr(options.profile), "seed": repr(case.recipe.seed)}
    if result.types:
        arguments["types"] = repr(result.types)
    if result.declared_tolerance:
        arguments["tolerance"] = repr(tuple(result.declared_tolerance))
    arguments |= _case_arguments(case)
    # An expected failure is a known one, which needs no history.
    if evidence.covered_by is None:
        arguments["earlier"] = repr([(t.check, t.dtype, t.types) for t in evidence.earlier])
        arguments["run_seed"] = repr(options.seed)
    imports = ["import numpy as np", "from numpy import inf, nan"]
    if any(numbers.name_of(array.dtype).startswith(("bfloat", "float8")) for array in case.arrays):
        imports.insert(0, "import ml_dtypes  # It adds dtypes to numpy.")
    return _call_text("reproduce", arguments, imports, pickled_plugins)


def _node_script(
    result: Result, model: ModelOptions, options: Options, pickled_plugins: bytes | None
) -> str:
    values = {
        "model": model.path,
        "node": result.nodes[0],
        "kernel": result.kernel,
        "device": result.device,
        "inputs": _plain_shapes(model.inputs),
        "seed": options.seed,
        "tolerances": [(t.op, t.dtype, t.rtol, t.atol) for t in options.tolerances],
    }
    arguments = {name: repr(value) for name, value in values.items() if value}
    return _call_text("reproduce_node", arguments, [], pickled_plugins)


def _plain_shapes(inputs: Mapping[str, Sequence[int | None]] | Sequence[str]) -> object:
    if not isinstance(inputs, Mapping):
        return list(inputs)
    return {name: [size and int(size) for size in shape] for name, shape in inputs.items()}


def _call_text(
    function: str, arguments: dict[str, str], imports: list[str], pickled_plugins: bytes | None
) -> str:
    """A script that calls one of the kit's functions."""
    if switches := environment.switches():
        settings = [f"os.environ.setdefault({name!r}, {v!r})" for name, v in switches.items()]
        imports = [
            "import os",
            "",
            "# The switches of the run that failed.",
            *settings,
            "",
            *imports,
        ]
    if pickled_plugins:
        imports = [*imports, "import base64, pickle"]
        text = base64.b64encode(pickled_plugins).decode()
        arguments["plugins"] = f"pickle.loads(base64.b64decode({text!r}))"
    body = textwrap.indent("".join(f"{name}={text},\n" for name, text in arguments.items()), "    ")
    lines = [
        *imports,
        "",
        f"from opdock_conformance import {function}",
        "",
        f"{function}(\n{body})",
    ]
    return "\n".join(lines).lstrip() + "\n"


def _case_arguments(case: Case) -> dict[str, str]:
    recipe = case.recipe
    if recipe.scenario is not None:
        return {"scenario": repr(recipe.scenario)}
    is_small = sum(array.size for array in case.arrays) <= MAX_LITERAL_ELEMENTS
    is_literal = bool(case.arrays) and (is_small or case.mistake is not None)
    arguments = {
        "attrs": repr(case.attrs if is_literal else recipe.attrs),
        "sizes": repr(recipe.sizes),
        "flavor": repr(recipe.flavor),
    }
    if recipe.filled:
        arguments["filled"] = repr(recipe.filled)
    details = {
        "target": recipe.target,
        "choices": recipe.choices,
        "elementwise": case.is_elementwise or None,
        "mistake": case.mistake,
    }
    if details := {name: value for name, value in details.items() if value is not None}:
        arguments["details"] = repr(details)
    if is_literal:
        lines = "".join(f"    {name!r}: {_literal(v)},\n" for name, v in case.inputs.items())
        arguments["inputs"] = f"{{\n{lines}}}"
    return arguments


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    reshape = "" if value.size else f".reshape({value.shape})"
    return f"np.array({_text(numbers.widen(value).tolist())}, {str(value.dtype)!r}){reshape}"


def _text(value: Any) -> str:
    """As `repr`, which cannot write back a complex number with a NaN or a negative zero."""
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"complex({value.real!r}, {value.imag!r})" if isinstance(value, complex) else repr(value)


def _shape(value: Any) -> str:
    return str([a.shape for a in value] if isinstance(value, list) else value.shape)
