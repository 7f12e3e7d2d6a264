"""The ops that set the engine up, and those that a core runs in each step."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt

from opdock import (
    Attr,
    Build,
    Call,
    Count,
    DType,
    Edges,
    Invocation,
    Op,
    Shape,
    Tensor,
    TensorLike,
    TensorList,
    Tensors,
)
from opdock_tpu_embedding.config_reading import parse_config
from opdock_tpu_embedding.ops._shared import (
    Nothing,
    _WithConfig,
    _WithOptionalConfig,
    naming_the_op,
)

_FLOAT = DType("float32")


@naming_the_op
def _valid_config(call: Invocation) -> None:
    """The config is a valid TPUEmbeddingConfiguration."""
    parse_config(call.attrs["config"])


@naming_the_op
def _activation_shapes(call: Invocation) -> None:
    """There is one output for each feature descriptor, or in the legacy form for each table."""
    config = parse_config(call.attrs["config"])
    config.check_output_count("num_outputs", call.attrs["num_outputs"])
    call.set_output_shape("outputs", config.activation_shapes())


@naming_the_op
def _gradient_shapes(call: Invocation) -> None:
    """The inputs are shaped as Recv's outputs, and there is one rate for each dynamic tag."""
    config = parse_config(call.attrs["config"])
    config.check_send_counts(call.attrs["N"], call.attrs["NN"])
    for index, shape in enumerate(config.activation_shapes()):
        because = f"that of the activations of {config.outputs[index].label}"
        call.require_shape("inputs", shape, because, index)


class ConfigureTPUEmbedding(_WithConfig, rules=[_valid_config]):
    """Sets up the embedding engine's tables, features and cores. It allocates no table."""

    call = Call(Nothing, Nothing)
    build = Build(Nothing, Nothing)


class IsTPUEmbeddingInitialized(_WithOptionalConfig):
    """Whether ConfigureTPUEmbedding has run. The emulator ignores `config`."""

    class Outputs(Edges):
        is_tpu_embedding_initialized: Annotated[Tensor, DType("bool"), Shape("")]

    call = Call(Nothing, Outputs)
    build = Build(Nothing, Outputs)


class RecvTPUEmbeddingActivations(_WithConfig, rules=[_activation_shapes]):
    """Looks up the oldest batch that is queued for this core.

    Each cell of an output is the sum of c * table[id] over its ids. With weights w, c is w for the
    combiner `sum`, w / sum(w) for `mean` and w / sqrt(sum(w^2)) for `sqrtn`.
    """

    num_outputs: Attr[PositiveInt] = Attr(..., "How many outputs the config describes.")

    class Outputs(Edges):
        outputs: Annotated[
            tuple[Tensor, ...],
            _FLOAT,
            Count("num_outputs"),
            "input_shape + [dimension] for each feature; in the legacy form "
            "[batch_size_per_tensor_core * num_features, dimension] for each table.",
        ]

    call = Call(Nothing, Outputs)
    build = Build(Nothing, Outputs)


class SendTPUEmbeddingGradients(_WithConfig, rules=[_gradient_shapes]):
    """Trains the tables from the gradients of the activations that this core last received.

    A row's gradient is the sum of c * (its cell's gradient) over its occurrences on all cores, with
    c as in RecvTPUEmbeddingActivations. The optimizers run once every core has sent.
    """

    class Inputs(Tensors):
        inputs: Annotated[TensorList, _FLOAT, Count("N"), "The gradient of each output of Recv."]
        learning_rates: Annotated[
            TensorList, _FLOAT, Count("NN", minimum=0), Shape(""), "One for each dynamic tag."
        ]

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, Nothing)
    build = Build(Inputs, Inst)


class TPUEmbeddingActivations(Op):
    """Returns `sliced_activations`. TensorFlow 1 used it to mark where gradients are collected."""

    table_id: Attr[NonNegativeInt] = Attr(..., "The table that was looked up.")
    lookup_id: Attr[NonNegativeInt] = Attr(..., "Which of its lookups this is.")

    class Inputs(Tensors):
        embedding_variable: Annotated[
            TensorLike, _FLOAT, Shape("*any"), "Stands for the table; its value is not used."
        ]
        sliced_activations: Annotated[TensorLike, _FLOAT, Shape("*sizes")]

    class Outputs(Tensors):
        output: Annotated[Tensor, _FLOAT, Shape("*sizes")]

    class Inst(Inputs, Outputs, Edges): ...

    call = Call(Inputs, Outputs)
    build = Build(Inputs, Inst)
