"""Runs a `.tflite` file on LiteRT, with floats at its interface, and reads its inner tensors."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdock import Array, ModelError
from opdock.extend import ConvertedFile, Layer, Port, Run

_Details = Mapping[str, Any]
"""What the interpreter tells of a tensor."""


class Loaded:
    """An interpreter. Inputs and outputs have the names of its signature, if it has one."""

    def __init__(
        self, content: bytes, signature: str, with_xnnpack: bool = True, keeps_tensors: bool = False
    ) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        without_xnnpack = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = interpreter = Interpreter(
            model_content=content,
            experimental_op_resolver_type=OpResolverType.AUTO if with_xnnpack else without_xnnpack,
            experimental_preserve_all_tensors=keeps_tensors,
        )
        signatures = list(interpreter.get_signature_list())
        if len(signatures) > 1 and signature not in signatures:
            raise ModelError(f"it has the signatures {', '.join(signatures)}, and not {signature}")
        self._runner = None
        self.inputs = {each["name"]: each for each in interpreter.get_input_details()}
        self.outputs = {each["name"]: each for each in interpreter.get_output_details()}
        if signatures:
            key = signature if len(signatures) > 1 else signatures[0]
            runner = interpreter.get_signature_runner(key)
            self.inputs = _in_order(runner.get_input_details(), self.inputs)
            self.outputs = _in_order(runner.get_output_details(), self.outputs)
            self._runner = runner if len(signatures) > 1 else None
        self._shapes: object = None

    def by_name(self, inputs: Sequence[str], outputs: Sequence[str]) -> Run:
        def run(arrays: Sequence[Array]) -> list[Array]:
            given = dict(zip(inputs, arrays, strict=True))
            results = self._invoke({n: _stored(given[n], d) for n, d in self.inputs.items()})
            return [_as_floats(results[name], self.outputs[name]) for name in outputs]

        return run

    def _invoke(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        if self._runner:
            return dict(self._runner(**arrays))
        interpreter, shapes = self.interpreter, [array.shape for array in arrays.values()]
        if shapes != self._shapes:
            for name, array in arrays.items():
                interpreter.resize_tensor_input(self.inputs[name]["index"], array.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, array in arrays.items():
            interpreter.set_tensor(self.inputs[name]["index"], array)
        interpreter.invoke()
        results = read_outputs(interpreter, self.outputs.values())
        return dict(zip(self.outputs, results, strict=True))


def as_input(array: Array) -> Array:
    """The interpreter reads a scalar string's memory as its text, so it cannot be an object."""
    if array.dtype.kind != "O" or array.ndim:
        return array
    text = array.item()
    return np.array(text) if text else np.ndarray((), "S0")  # `np.array(b"")` holds one zero byte.


def read_outputs(interpreter: Any, outputs: Iterable[_Details]) -> list[Array]:
    """Their details are looked up anew, since a run may change their shapes."""
    now = {each["index"]: each for each in interpreter.get_output_details()}
    return [_tensor(interpreter, now[each["index"]]) for each in outputs]


def _tensor(interpreter: Any, details: _Details) -> Array:
    dtype = object if details["dtype"] == np.bytes_ else details["dtype"]
    if 0 in details["shape"]:  # The interpreter refuses to read it.
        return np.empty(details["shape"], dtype)
    return np.asarray(interpreter.get_tensor(details["index"]), dtype)


def read(path: Path, signature: str) -> ConvertedFile:
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise ModelError(f"{path} is no TFLite file: it starts with {content[:8]!r}")
    try:
        loaded = Loaded(content, signature)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    inputs, outputs = list(loaded.inputs), list(loaded.outputs)
    tensors = {each["index"]: each for each in loaded.interpreter.get_tensor_details()}
    operators = operators_of(content)
    computed = [index for _, made in operators for index in made if index in tensors]

    def layers(arrays: Sequence[Array]) -> list[Layer]:
        with warnings.catch_warnings(action="ignore"):  # It warns that this takes memory.
            kept = Loaded(content, signature, keeps_tensors=True)
        kept.by_name(inputs, outputs)(arrays)
        now = {each["index"]: each for each in kept.interpreter.get_tensor_details()}
        order = [each["index"] for each in kept.inputs.values()] + computed
        return [layer for index in order if (layer := _layer(kept, now.get(index)))]

    def input_port(name: str, details: _Details) -> Port:
        """A float input that is quantized at once has the range of that."""
        first = [made[0] for read, made in operators if read == [details["index"]] and made]
        limits = _limits(details) or next((_limits(tensors.get(i, details)) for i in first), None)
        return _port(name, details)._replace(limits=limits)

    return ConvertedFile(
        [input_port(name, details) for name, details in loaded.inputs.items()],
        [_port(name, details) for name, details in loaded.outputs.items()],
        _precision(tensors, computed),
        lambda: Loaded(content, signature).by_name(inputs, outputs),
        layers,
    )


def _in_order(named: Mapping[str, _Details], listed: Mapping[str, _Details]) -> dict[str, Any]:
    """Return a signature's tensors in the order in which a program that counts them gets them."""
    places = {each["index"]: place for place, each in enumerate(listed.values())}
    return dict(sorted(named.items(), key=lambda item: places.get(item[1]["index"], 0)))


def operators_of(content: bytes) -> list[tuple[list[int], list[int]]]:
    """Return the tensors that each operator of the main graph reads and makes, in order."""
    from ai_edge_litert.schema_py_generated import Model

    graph = Model.GetRootAs(content).Subgraphs(0)
    return [
        (
            [op.Inputs(i) for i in range(op.InputsLength())],
            [op.Outputs(i) for i in range(op.OutputsLength())],
        )
        for op in map(graph.Operators, range(graph.OperatorsLength()))
    ]


def _precision(tensors: Mapping[int, _Details], computed: Sequence[int]) -> str:
    if any(_step(tensors[index]) for index in computed):
        return "int8"
    if any(len(each["quantization_parameters"]["scales"]) for each in tensors.values()):
        return "dynamic"
    return "float16" if any(each["dtype"] == np.float16 for each in tensors.values()) else "float32"


def _port(name: str, details: _Details) -> Port:
    shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
    dtype = "string" if details["dtype"] == np.bytes_ else np.dtype(details["dtype"]).name
    return Port(name, details["name"], "float32" if _step(details) else dtype, shape)


def _layer(loaded: Loaded, details: _Details | None) -> Layer | None:
    if details is None or not (_step(details) or details["dtype"] == np.float32):
        return None
    try:
        value = _as_floats(_tensor(loaded.interpreter, details), details)
    except ValueError:  # A delegate keeps it to itself.
        return None
    return Layer(details["name"].split(";"), value, _step(details), _limits(details))


def _step(details: _Details) -> float:
    return float(details["quantization"][0]) if np.dtype(details["dtype"]).kind in "iu" else 0.0


def _limits(details: _Details) -> tuple[float, float] | None:
    if not _step(details):
        return None
    (step, zero), whole = details["quantization"], np.iinfo(details["dtype"])
    return step * (whole.min - zero), step * (whole.max - zero)


def _stored(array: Array, details: _Details) -> Array:
    """Return an input as the interpreter takes it."""
    if not _step(details) or array.dtype == details["dtype"]:
        return as_input(array)
    (step, zero), whole = details["quantization"], np.iinfo(details["dtype"])
    return np.asarray(np.clip(np.rint(array / step) + zero, whole.min, whole.max), whole.dtype)


def _as_floats(array: Array, details: _Details) -> Array:
    if not _step(details):
        return array.astype(object) if array.dtype.kind == "S" else array
    step, zero = details["quantization"]
    return np.asarray((array.astype(np.float32) - zero) * step, np.float32)
