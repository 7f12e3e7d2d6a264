"""Turns a failing case into its detail, with a script that runs it again."""

import base64
import textwrap
from typing import Any

import numpy as np

from opdock_conformance.assignment import Evidence
from opdock_conformance.compare import widen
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
        script=_script(result, case, options, pickled_plugins),
    )
    return result.changed(detail=detail)


def _script(result: Result, case: Case, options: Options, pickled_plugins: bytes | None) -> str:
    recipe = case.recipe
    named = ("op", "kernel", "check", "dtype", "device")
    arguments = {name: repr(getattr(result, name)) for name in named}
    arguments |= {"profile": repr(options.profile), "seed": repr(recipe.seed)}
    if recipe.script is not None:
        arguments["scenario"] = repr(recipe.script)
    else:
        arrays = [a for value in case.inputs.values() for a in _elements(value)]
        is_literal = len(arrays) > 0 and sum(a.size for a in arrays) <= MAX_LITERAL_ELEMENTS
        arguments["attrs"] = repr(case.attrs if is_literal else recipe.attrs)
        arguments |= {"sizes": repr(recipe.sizes), "flavor": repr(recipe.flavor)}
        if recipe.filled:
            arguments["filled"] = repr(recipe.filled)
        if is_literal:
            lines = "".join(f"    {name!r}: {_literal(v)},\n" for name, v in case.inputs.items())
            arguments["inputs"] = f"{{\n{lines}}}"
    imports = ["import numpy as np", "from numpy import inf, nan"]
    if pickled_plugins:
        imports += ["import base64, pickle"]
        text = base64.b64encode(pickled_plugins).decode()
        arguments["plugins"] = f"pickle.loads(base64.b64decode({text!r}))"
    body = textwrap.indent("".join(f"{name}={text},\n" for name, text in arguments.items()), "    ")
    return "\n".join(
        [*imports, "", "from opdock_conformance import reproduce", "", f"reproduce(\n{body})\n"]
    )


def _elements(value: Any) -> list[np.ndarray]:
    return value if isinstance(value, list) else [value]


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    reshape = "" if value.size else f".reshape({value.shape})"
    return f"np.array({widen(value).tolist()!r}, {str(value.dtype)!r}){reshape}"


def _shape(value: Any) -> str:
    return str([a.shape for a in value] if isinstance(value, list) else value.shape)
