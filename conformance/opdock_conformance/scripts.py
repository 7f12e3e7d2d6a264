"""Turns a failing case into its detail, with a script that runs it again."""

import base64
import textwrap
from typing import Any

from opdock.extend.testing import numbers
from opdock_conformance.assignment import Evidence
from opdock_conformance.options import Options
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
        script=_script(evidence, case, options, pickled_plugins),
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
    if pickled_plugins:
        imports += ["import base64, pickle"]
        text = base64.b64encode(pickled_plugins).decode()
        arguments["plugins"] = f"pickle.loads(base64.b64decode({text!r}))"
    body = textwrap.indent("".join(f"{name}={text},\n" for name, text in arguments.items()), "    ")
    return "\n".join(
        [*imports, "", "from opdock_conformance import reproduce", "", f"reproduce(\n{body})\n"]
    )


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
