"""Turns a failing case into its detail, with a script that runs it again.

People share reports, so a report's script holds neither a local kernel's pickle, with its closure
and globals, nor large inputs. The files in the folder of `--scripts` hold both.
"""

import base64
import dataclasses
import itertools
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opdock import OpdockError
from opdock.extend import staged, write_whole
from opdock.extend.testing import Request, numbers
from opdock_conformance import environment
from opdock_conformance.messages import Evidence, Setup
from opdock_conformance.results import Detail, Result
from opdock_conformance.sampling.cases import Case
from opdock_conformance.scripts import input_files

MAX_LITERAL_ELEMENTS = 5000
MAX_SCRIPT_NAME = 180
_IMPORTS = {
    r"pickle\.": "import base64, pickle",
    r"Path\(": "from pathlib import Path",
    r"'(bfloat|float8)\w+'\)": "import ml_dtypes  # It adds dtypes to numpy.",
    r"np\.": "import numpy as np",
    r"\b(inf|nan)\b": "from numpy import inf, nan",
}
"""Each with the pattern of its use."""


def with_detail(evidence: Evidence, setup: Setup, has_own_plugins: bool = False) -> Result:
    result, case = evidence.result, evidence.case
    if evidence.others:
        others = [with_detail(other, setup, has_own_plugins) for other in evidence.others]
        result = result.changed(other_faults=others)
    if case is None:
        return result
    try:
        script = _script(evidence, setup, {"plugins": '"left out"'} if has_own_plugins else {})
    except Exception as error:  # A case that cannot be written out still has its verdict.
        return result.changed(message=f"{result.message}\n(There is no script for it: {error!r})")
    detail = Detail(
        attrs={name: f"{value!r:.200}" for name, value in case.attrs.items()},
        shapes={name: _shape(value) for name, value in case.inputs.items() if value is not None},
        worst=evidence.worst,
        script=script,
    )
    return result.changed(detail=detail)


class ScriptFolder:
    """Writes each failure's script as it comes, so that no large input stays in memory."""

    def __init__(self, folder: Path | None, pickled_plugins: bytes | None) -> None:
        self._folder, self._pickled_plugins = folder, pickled_plugins
        self.has_own_plugins = pickled_plugins is not None
        self._taken: set[str] = set()
        self.unwritten: list[str] = []

    def write(self, evidence: Evidence, setup: Setup) -> Path | None:
        if self._folder is None or evidence.case is None or self.unwritten:
            return None
        path, private = self._folder / f"{self._name(evidence.result)}.py", {}
        if self._pickled_plugins:
            text = base64.b64encode(self._pickled_plugins).decode()
            private["plugins"] = f"pickle.loads(base64.b64decode({text!r}))"
        try:
            if evidence.script and evidence.script.arrays:
                with staged(path.with_suffix(".npz")) as draft:
                    draft.write_bytes(evidence.script.arrays)
            elif _is_large(evidence.case):
                input_files.save(path.with_suffix(".npz"), evidence.case.inputs)
                private["inputs"] = 'Path(__file__).with_suffix(".npz")'
            write_whole(path, _script(evidence, setup, private))
        except OpdockError as error:
            self.unwritten.append(str(error))
            return None
        return path

    def _name(self, result: Result) -> str:
        name = re.sub(r"\W", "_", result.id, flags=re.ASCII)[:MAX_SCRIPT_NAME]
        # A check may find several faults, and ids may differ only in punctuation or in case.
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(free for free in names if free.lower() not in self._taken)
        self._taken.add(name.lower())
        return name


def _script(evidence: Evidence, setup: Setup, further: Mapping[str, str]) -> str:
    """`further` has the source text of more arguments."""
    if evidence.script:
        plugins = further.get("plugins", "None")
        text = evidence.script.text.replace("plugins=None", f"plugins={plugins}")
        if "pickle.loads(" in text:
            text = text.replace("import os", "import base64, os, pickle", 1)
        return text
    return _call_text({**_op_arguments(evidence, setup), **further})


def _op_arguments(evidence: Evidence, setup: Setup) -> dict[str, str]:
    result, case = evidence.result, evidence.case
    assert case is not None
    request, plain = case.request, Request(0)
    details = {
        field.name: getattr(request, field.name)
        for field in dataclasses.fields(request)
        if field.name != "seed" and getattr(request, field.name) != getattr(plain, field.name)
    }
    details |= {"elementwise": True} if case.is_elementwise else {}
    details |= {"mistake": case.mistake} if case.mistake else {}
    details |= {"checksum": input_files.checksum(case)} if _is_large(case) else {}
    values = {
        **{name: getattr(result, name) for name in ("op", "kernel", "check", "dtype", "device")},
        "profile": setup.options.profile,
        "seed": request.seed,
        "types": result.types or None,
        "tolerance": result.declared_tolerance,
        "scenario": case.scenario,
        "attrs": case.attrs or None,
        "details": details or None,
    }
    if not result.known_defect:  # A known failure needs no history.
        values["earlier"] = [(task.check, task.dtype, task.types) for task in evidence.earlier]
        values["run_seed"] = setup.options.seed
    arguments = {name: repr(value) for name, value in values.items() if value is not None}
    if case.arrays and not _is_large(case):
        lines = "".join(f"    {name!r}: {_literal(v)},\n" for name, v in case.inputs.items())
        arguments["inputs"] = f"{{\n{lines}}}"
    return arguments


def _call_text(arguments: Mapping[str, str]) -> str:
    """A script that calls `reproduce`."""
    body = textwrap.indent("".join(f"{name}={text},\n" for name, text in arguments.items()), "    ")
    lines = [line for use, line in _IMPORTS.items() if re.search(use, body)]
    if switches := environment.switches():
        settings = [f"os.environ.setdefault({name!r}, {v!r})" for name, v in switches.items()]
        lines = ["import os", "", "# The switches of the run that failed.", *settings, "", *lines]
    lines += ["", "from opdock_conformance import reproduce", "", f"reproduce(\n{body})"]
    return "\n".join(lines).lstrip() + "\n"


def _is_large(case: Case) -> bool:
    """Whether to leave the inputs out of the text. A report's script then draws them again."""
    return case.is_as_drawn and sum(array.size for array in case.arrays) > MAX_LITERAL_ELEMENTS


def _literal(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    elements, dtype = numbers.widen(value), str(value.dtype)
    if value.size > 1 and len(set(map(repr, elements.ravel().tolist()))) == 1:
        return f"np.full({value.shape}, {_text(elements.item(0))}, {dtype!r})"
    reshape = "" if value.size else f".reshape({value.shape})"
    return f"np.array({_text(elements.tolist())}, {dtype!r}){reshape}"


def _text(value: Any) -> str:
    """As `repr`, which cannot write back a complex number with a NaN or a negative zero."""
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return f"complex({value.real!r}, {value.imag!r})" if isinstance(value, complex) else repr(value)


def _shape(value: Any) -> str:
    return str([a.shape for a in value] if isinstance(value, list) else value.shape)
