"""Everything that the command, pytest and `conform()` can ask for, under the same names."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from opdock_conformance.errors import UsageError
from opdock_conformance.results import MAX_SHARDS

Profile = Literal["quick", "full"]
StartMethod = Literal["auto", "fork", "spawn"]

MAX_JOBS = 256
MAX_MODEL_BYTES = MAX_DATA_BYTES = 2**31
MAX_SIZE = 2**26
MAX_CHAINS = 100_000


@dataclass(frozen=True)
class Flag:
    """How an option looks on the command line."""

    metavar: str
    """Empty for a switch."""
    help: str
    names: Sequence[str] = ()
    """By default the field's own, with dashes."""
    repeats: bool = False


def _named_numbers(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    if not all(isinstance(text, str) and "=" in text for text in given):
        raise ValueError("expected NAME=N, such as inner=4096")
    return dict(text.split("=", 1) for text in given)


def _shard(given: Any) -> tuple[int, int]:
    parts = given.split("/") if isinstance(given, str) else given
    is_pair = isinstance(parts, list | tuple) and len(parts) == 2
    if is_pair and all(re.fullmatch("[0-9]{1,9}", str(part)) for part in parts):
        index, count = map(int, parts)
        if 1 <= index <= count <= MAX_SHARDS:
            return index, count
    raise ValueError(f"expected I/N with 1 <= I <= N <= {MAX_SHARDS}, such as 1/4")


_Shard = Annotated[tuple[int, int], BeforeValidator(_shard)]
_OneOrSeveral = BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
_Names = Annotated[tuple[str, ...], _OneOrSeveral]
_Shapes = Annotated[tuple[str, ...] | Mapping[str, Any], _OneOrSeveral]
_Sizes = Annotated[
    dict[str, Annotated[int, Field(ge=0, le=MAX_SIZE)]], BeforeValidator(_named_numbers)
]
_Data = Annotated[
    Any, BeforeValidator(lambda given: Path(given) if isinstance(given, str) else given)
]
_Text = Annotated[str, Field(min_length=1)]
_Positive = Annotated[float, Field(gt=0)]
_Chains = Annotated[int, Field(ge=1, le=MAX_CHAINS)]
_Jobs = Annotated[int, Field(ge=1, le=MAX_JOBS)]


class Options(BaseModel):
    """A run's options. An empty filter selects all."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    plugin: Annotated[_Names, Flag("P", "The kernels that P registered.", repeats=True)] = ()
    op: Annotated[_Names, Flag("OP", "Only this op.", repeats=True)] = ()
    kernel: Annotated[_Names, Flag("K", "Only kernels of this name.", repeats=True)] = ()
    check: Annotated[
        _Names,
        Flag("C", "Such as modes.xla, or values, or values$ for that id alone.", repeats=True),
    ] = ()
    dtype: Annotated[_Names, Flag("T", "Only this dtype, such as float16.", repeats=True)] = ()
    device: Annotated[_Text | None, Flag("D", "Only on this device, such as /XPU:0.")] = None
    model: Annotated[
        Path | None, Flag("MODEL", "Convert and test this SavedModel, graph file or Keras 3 file.")
    ] = None
    data: Annotated[_Data, Flag("FILE", "The model's real inputs, as .npz by name or .npy.")] = None
    signature: Annotated[_Text | None, Flag("NAME", "The model's signature to test.")] = None
    converted: Annotated[
        Path | None, Flag("FILE", "Test this .tflite or .onnx file against the model.")
    ] = None
    inputs: Annotated[
        _Shapes,
        Flag("NAME:SHAPE", "The shape of a model's input, as in x:1,20,3.", ["--input"], True),
    ] = ()
    sizes: Annotated[
        _Sizes, Flag("NAME=N", "Also test at this named size of a declared op.", ["--size"], True)
    ] = {}
    chains: Annotated[
        _Chains | None, Flag("N", "Test N generated chains of ops, in place of single ops.")
    ] = None
    profile: Annotated[Profile, Flag("quick|full", "How many cases.")] = "quick"
    seed: Annotated[int, Field(ge=0), Flag("N", "Chooses the cases' data.")] = 0
    shard: Annotated[
        _Shard | None, Flag("I/N", "Run the I-th of N parts. `opdock report` merges them.")
    ] = None
    resume: Annotated[
        Path | None, Flag("REPORT", "Keep what passed in this report, and run the rest.")
    ] = None
    jobs: Annotated[
        _Jobs | None, Flag("N", "Workers. By default one a core, up to 8.", ["--jobs", "-j"])
    ] = None
    timeout: Annotated[_Positive, Flag("S", "Seconds for one case.")] = 60.0
    memory: Annotated[_Positive, Flag("GIB", "GiB for one worker.")] = 4.0
    start_method: Annotated[
        StartMethod,
        Flag("auto|fork|spawn", "How workers start. auto spawns with a device plugin or on macOS."),
    ] = "auto"
    expected_failures: Annotated[
        Path | None, Flag("FILE", "A TOML file of expected failures and tolerances.")
    ] = None
    update_expected: Annotated[bool, Flag("", "Rewrite that file from this run.")] = False
    baseline: Annotated[
        Path | None, Flag("REPORT", "Fail if a check that passed in this report no longer does.")
    ] = None
    json_file: Annotated[
        Path | None, Field(alias="json"), Flag("FILE", "Write the report as JSON.")
    ] = None
    junit: Annotated[Path | None, Flag("FILE", "Write the report as JUnit XML.")] = None
    html: Annotated[Path | None, Flag("FILE", "Write the report as one HTML page.")] = None
    scripts: Annotated[Path | None, Flag("FOLDER", "Write a script for each failure here.")] = None

    @classmethod
    def checked(cls, keywords: Mapping[str, Any]) -> Self:
        """The options, or a `UsageError` that names the first mistake."""
        try:
            return cls(**keywords)
        except ValidationError as error:
            first = error.errors()[0]
            name, cause = first["loc"][0], first["msg"].replace("Input should be", "expected")
            cause = cause.removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                cause = f"but there is no such option (options: {', '.join(flags())})"
            raise UsageError(f"{name} is {first['input']!r:.100}, {cause}") from None

    def model_post_init(self, context: Any, /) -> None:
        if self.update_expected and not self.expected_failures:
            raise UsageError("--update-expected needs --expected-failures FILE")
        of_models = {
            "input": self.inputs or None,
            "data": self.data,
            "signature": self.signature,
            "converted": self.converted,
        }
        for name, value in of_models.items():
            if value is not None and not self.model:
                raise UsageError(f"--{name} needs --model MODEL")
        if self.converted and (self.op or self.dtype):
            raise UsageError("--converted tests the whole file, so it takes no --op or --dtype")
        for path in (self.data, self.converted):
            if isinstance(path, Path) and not path.is_file():
                raise UsageError(f"there is no file {path}")
        if self.chains and (self.model or self.plugin or self.op or self.check or self.sizes):
            raise UsageError(
                "--chains draws its own graphs, so it takes no --model, --plugin, --op, --check "
                "or --size"
            )
        if self.model and (self.plugin or self.check):
            raise UsageError("--model tests the model's values, so it takes no --plugin or --check")
        if self.model and not self.model.exists():
            raise UsageError(f"there is no model at {self.model}")

    def with_room_for_the_model(self) -> Self:
        """The default limits of time and memory are for one op, so a model's grow with its size."""
        if not self.model:
            return self
        size = _bytes_of(self.model)
        if size > MAX_MODEL_BYTES:
            raise UsageError(
                f"{self.model} is too large: {size} bytes, expected at most {MAX_MODEL_BYTES}"
            )
        gib = (size + sum(map(_bytes_of, (self.data, self.converted)))) / 2**30
        limits = {"timeout": 300 + 1000 * gib, "memory": 8 + 48 * gib}
        return self.model_copy(
            update={k: v for k, v in limits.items() if k not in self.model_fields_set}
        )


def _bytes_of(given: Any) -> int:
    """The size of a file, of a SavedModel's graph and variables, or of arrays."""
    if isinstance(given, Mapping):
        return sum(map(_bytes_of, given.values()))
    if not isinstance(given, Path):
        return int(getattr(given, "nbytes", 0))
    parts = [given, *given.glob("saved_model.pb*"), *given.glob("variables/*")]
    parts += given.parent.glob(f"{glob.escape(given.stem)}.data-*")
    return sum(part.stat().st_size for part in parts if part.is_file())


def flags() -> dict[str, tuple[Flag, Any]]:
    """By keyword, each option's flag and default."""
    found = {}
    for name, field in Options.model_fields.items():
        keyword = field.alias or name
        flag = next(note for note in field.metadata if isinstance(note, Flag))
        names = flag.names or [f"--{keyword.replace('_', '-')}"]
        found[keyword] = Flag(flag.metavar, flag.help, names, flag.repeats), field.default
    return found


def selects_check(pattern: str, check: str) -> bool:
    """`modes` selects `modes.xla` too, and `values$` nothing under `values`."""
    return fnmatchcase(check, pattern.removesuffix("$")) or check.startswith(f"{pattern}.")
