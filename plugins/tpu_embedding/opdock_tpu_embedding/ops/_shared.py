"""What the declarations have in common."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from opdock import Attr, Edges, Invocation, Op, SchemaError
from opdock_tpu_embedding.config_reading import serialize

Rule: TypeAlias = Callable[[Invocation], None]

ConfigLike: TypeAlias = Annotated[Any, BeforeValidator(serialize)]
"""A TPUEmbeddingConfiguration or its bytes. A builder holds the bytes."""


class Nothing(Edges):
    """No tensors."""


class _WithConfig(Op):
    config: Attr[ConfigLike] = Attr(..., "A TPUEmbeddingConfiguration, or its serialized bytes.")


class _WithOptionalConfig(Op):
    config: Attr[ConfigLike] = Attr(b"", "The engine's TPUEmbeddingConfiguration, or empty.")


def naming_the_op(rule: Rule) -> Rule:
    """The engine shares these checks, so their errors do not know the op."""

    @functools.wraps(rule)
    def named(call: Invocation) -> None:
        try:
            rule(call)
        except SchemaError as error:
            raise call.refusal(str(error).removeprefix(f"{call.schema.name}: ")) from None

    return named
