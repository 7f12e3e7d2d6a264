"""What a plugin tells `inspect` and `port`: repairs, other kinds of file, and wrong gradients."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from opdock.contracts.model_report import ModelReport


@dataclass(frozen=True)
class Repair:
    """`mend` changes a MetaGraphDef in place, and gives a sentence for each change.

    `port` runs it before it replaces any node. A bare GraphDef comes as its `graph_def`.
    """

    name: str
    mend: Callable[[Any], Iterable[str]]


@dataclass(frozen=True)
class ModelFormat:
    """A kind of file besides TensorFlow's graphs. Its functions raise `ModelError` on a bad one."""

    name: str
    _: KW_ONLY
    recognises: Callable[[Path], bool]
    """Asked of every path, also of a missing one, so it should be quick."""
    inspect: Callable[..., ModelReport]
    """Called as `inspect(path, **options)`."""
    port: Callable[..., ModelReport]
    """Called as `port(source, target, **options)`. What it writes to `target` is moved into place
    unless the report has blockers."""
    options: Collection[str] = ()
    """Which of `outputs`, `inputs`, `tags`, `weights` and `custom_objects` both functions take.

    They get only those that the caller gave. Any other option is an error before they are called.
    """


@dataclass(frozen=True)
class WrongGradient:
    """A graph that trains nodes of `op` through nodes of `backward` gets a wrong gradient."""

    op: str
    backward: str
    reason: str
    _: KW_ONLY
    when: Callable[[Mapping[str, Any]], bool] = lambda attrs: True
    """Whether it holds for a node of `op` with these attributes, the defaults included."""
