"""The one rule for TensorFlow names that Python or opdock has taken: append an underscore."""

import keyword
from collections.abc import Container

BUILDER_NAMES = frozenset(
    {"add_control_input", "build", "call", "named", "schema", "target_device_name", "using"}
)
INST_NAMES = frozenset({"op", "schema"})


def free_name(name: str, taken: Container[str] = ()) -> str:
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    return name
