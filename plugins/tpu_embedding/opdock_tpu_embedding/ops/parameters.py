"""The ops that put a shard's parameters and optimizer slots into the engine, and take them out."""

import inspect
import textwrap
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Generic, ParamSpec, TypeVar

from pydantic import PositiveInt

from opdock import Attr, Build, Call, Count, DType, Edges, Invocation, Op, TensorList
from opdock_tpu_embedding import algorithms
from opdock_tpu_embedding.algorithms import ALL_SLOTS, WITH_OWN_OPS, Algorithm, Slots
from opdock_tpu_embedding.config import Config, check_shard_id, check_table_choice
from opdock_tpu_embedding.config_reading import parse_config
from opdock_tpu_embedding.ops._shared import (
    Nothing,
    Rule,
    _WithConfig,
    _WithOptionalConfig,
    naming_the_op,
)

P = ParamSpec("P")
SlotsT = TypeVar("SlotsT", bound=Slots)

ForEachTable = Annotated[TensorList, DType("float32"), Count("NumTables")]


class AllSlots(Edges):
    parameters: ForEachTable
    auxiliary1: ForEachTable
    auxiliary2: ForEachTable
    auxiliary3: ForEachTable
    auxiliary4: ForEachTable
    auxiliary5: ForEachTable
    auxiliary6: ForEachTable
    auxiliary7: ForEachTable


def _shard_of(call: Invocation) -> tuple[int, int]:
    return call.attrs["num_shards"], call.attrs["shard_id"]


def _config_of_all(call: Invocation) -> Config:
    config = parse_config(call.attrs["config"])
    config.check_table_count(call.attrs["NumTables"])
    check_shard_id(*_shard_of(call))
    return config


@naming_the_op
def _loaded_shapes(call: Invocation) -> None:
    """A slot that a table uses is shaped as its shard, and any other has no elements."""
    for position, table in enumerate(_config_of_all(call).tables):
        shape, because = table.shard_shape(*_shard_of(call)), table.describe(*_shard_of(call))
        for name in ALL_SLOTS[: table.slot_count]:
            call.require_shape(name, shape, f"{because}; {table.describe_slots()}", position)
        for name in ALL_SLOTS[table.slot_count :]:
            count = call.element_count(name, position)
            unused = f"{name}[{position}] has {{}} elements, expected none: {{}}"
            call.require(count <= 0, unused, count, table.describe_slots())


@naming_the_op
def _retrieved_shapes(call: Invocation) -> None:
    """A slot that a table uses is shaped as its shard, and any other as (0, 0)."""
    config = _config_of_all(call)
    for slot, name in enumerate(ALL_SLOTS):
        call.set_output_shape(name, config.slot_shapes(slot, *_shard_of(call)))


def _addresses_a_table_of(algorithm: Algorithm) -> Rule:
    @naming_the_op
    def addresses_a_table(call: Invocation) -> None:
        """Exactly one of `table_id` and `table_name` is set, to a table with this optimizer."""
        choice = call.attrs["table_id"], call.attrs["table_name"]
        check_table_choice(*choice)
        check_shard_id(*_shard_of(call))
        if call.attrs["config"]:
            config = parse_config(call.attrs["config"])
            table = config.tables[config.find_table(*choice, algorithm)]
            shape = table.shard_shape(*_shard_of(call))
            for name in call.schema.input_args:
                call.require_shape(name, shape, table.describe(*_shard_of(call)))

    return addresses_a_table


class _OfShard(Op):
    num_shards: Attr[int] = Attr(..., "The config's num_hosts.")
    shard_id: Attr[int] = Attr(..., "Which shard, from 0.")


class LoadAllTPUEmbeddingParameters(_WithConfig, _OfShard, rules=[_loaded_shapes]):
    """Loads one shard of every table. Each list has one tensor for each table.

    `auxiliary<k>` is slot k of the table's optimizer. Unless gradient accumulation is DISABLED, the
    accumulation buffer follows the last slot. The lists after that take tensors with no elements.
    """

    call = Call(AllSlots, Nothing)
    build = Build(AllSlots, AllSlots)


class RetrieveAllTPUEmbeddingParameters(_WithConfig, _OfShard, rules=[_retrieved_shapes]):
    """Returns one shard of every table, laid out as LoadAllTPUEmbeddingParameters takes it."""

    NumTables: Attr[PositiveInt] = Attr(..., "How many tables the config has.")

    call = Call(Nothing, AllSlots)
    build = Build(Nothing, AllSlots)


class _OfTable(_WithOptionalConfig, _OfShard):
    table_id: Attr[int] = Attr(-1, "The table's position in the config. Negative means unset.")
    table_name: Attr[str] = Attr("", "The table's name, in place of table_id.")


class _Load(Generic[P], _OfTable):
    if TYPE_CHECKING:
        call: Call[P, Nothing]  # type: ignore[misc]
        build: Build[P, Any]  # type: ignore[misc]


class _Retrieve(Generic[SlotsT], _OfTable):
    if TYPE_CHECKING:
        call: Call[[], SlotsT]  # type: ignore[misc]
        build: Build[[], SlotsT]  # type: ignore[misc]


def _pair(slots: Callable[P, SlotsT]) -> tuple[type[_Load[P]], type[_Retrieve[SlotsT]]]:
    """An optimizer's Load and Retrieve op, typed by its slots."""
    model: Any = slots
    algorithm = WITH_OWN_OPS[model]
    formula = textwrap.indent(inspect.cleandoc(model.__doc__ or ""), "    ")

    def declare(verb: str, base: type[Op], call: Call[..., Any]) -> Any:
        doc = (
            f"{verb}s one shard of a table whose optimizer is `{algorithm.field}`.\n\n"
            f"A step updates a row w of `parameters` from its gradient g, at rate lr:\n\n{formula}"
        )
        return types.new_class(
            f"{verb}TPUEmbedding{algorithm.title}Parameters",
            (base,),
            {"rules": [_addresses_a_table_of(algorithm)]},
            lambda namespace: namespace.update(__module__=__name__, __doc__=doc, call=call),
        )

    return (
        declare("Load", _Load, Call(model, Nothing)),
        declare("Retrieve", _Retrieve, Call(Nothing, model)),
    )


(
    LoadTPUEmbeddingStochasticGradientDescentParameters,
    RetrieveTPUEmbeddingStochasticGradientDescentParameters,
) = _pair(algorithms.StochasticGradientDescent)
(LoadTPUEmbeddingAdagradParameters, RetrieveTPUEmbeddingAdagradParameters) = _pair(
    algorithms.Adagrad
)
(LoadTPUEmbeddingAdagradMomentumParameters, RetrieveTPUEmbeddingAdagradMomentumParameters) = _pair(
    algorithms.AdagradMomentum
)
(LoadTPUEmbeddingADAMParameters, RetrieveTPUEmbeddingADAMParameters) = _pair(algorithms.ADAM)
(LoadTPUEmbeddingFTRLParameters, RetrieveTPUEmbeddingFTRLParameters) = _pair(algorithms.FTRL)
(LoadTPUEmbeddingMomentumParameters, RetrieveTPUEmbeddingMomentumParameters) = _pair(
    algorithms.Momentum
)
(LoadTPUEmbeddingRMSPropParameters, RetrieveTPUEmbeddingRMSPropParameters) = _pair(
    algorithms.RMSProp
)
(LoadTPUEmbeddingCenteredRMSPropParameters, RetrieveTPUEmbeddingCenteredRMSPropParameters) = _pair(
    algorithms.CenteredRMSProp
)
(LoadTPUEmbeddingAdadeltaParameters, RetrieveTPUEmbeddingAdadeltaParameters) = _pair(
    algorithms.Adadelta
)
(LoadTPUEmbeddingProximalAdagradParameters, RetrieveTPUEmbeddingProximalAdagradParameters) = _pair(
    algorithms.ProximalAdagrad
)
(LoadTPUEmbeddingProximalYogiParameters, RetrieveTPUEmbeddingProximalYogiParameters) = _pair(
    algorithms.ProximalYogi
)
(LoadTPUEmbeddingMDLAdagradLightParameters, RetrieveTPUEmbeddingMDLAdagradLightParameters) = _pair(
    algorithms.MDLAdagradLight
)
(LoadTPUEmbeddingFrequencyEstimatorParameters, RetrieveTPUEmbeddingFrequencyEstimatorParameters) = (
    _pair(algorithms.FrequencyEstimator)
)
