"""TensorFlow's TPU embedding ops, and an emulator that runs them on the host."""

from typing import TYPE_CHECKING

from opdock_tpu_embedding.config_reading import read_config
from opdock_tpu_embedding.cores import on_core
from opdock_tpu_embedding.emulator import fresh_engine, place_shards, reset, shard_variables
from opdock_tpu_embedding.ops.enqueue import (
    DynamicEnqueueTPUEmbeddingArbitraryTensorBatch,
    DynamicEnqueueTPUEmbeddingRaggedTensorBatch,
    EnqueueTPUEmbeddingArbitraryTensorBatch,
    EnqueueTPUEmbeddingIntegerBatch,
    EnqueueTPUEmbeddingRaggedTensorBatch,
    EnqueueTPUEmbeddingSparseBatch,
    EnqueueTPUEmbeddingSparseTensorBatch,
)
from opdock_tpu_embedding.ops.parameters import (
    LoadAllTPUEmbeddingParameters,
    LoadTPUEmbeddingAdadeltaParameters,
    LoadTPUEmbeddingAdagradMomentumParameters,
    LoadTPUEmbeddingAdagradParameters,
    LoadTPUEmbeddingADAMParameters,
    LoadTPUEmbeddingCenteredRMSPropParameters,
    LoadTPUEmbeddingFrequencyEstimatorParameters,
    LoadTPUEmbeddingFTRLParameters,
    LoadTPUEmbeddingMDLAdagradLightParameters,
    LoadTPUEmbeddingMomentumParameters,
    LoadTPUEmbeddingProximalAdagradParameters,
    LoadTPUEmbeddingProximalYogiParameters,
    LoadTPUEmbeddingRMSPropParameters,
    LoadTPUEmbeddingStochasticGradientDescentParameters,
    RetrieveAllTPUEmbeddingParameters,
    RetrieveTPUEmbeddingAdadeltaParameters,
    RetrieveTPUEmbeddingAdagradMomentumParameters,
    RetrieveTPUEmbeddingAdagradParameters,
    RetrieveTPUEmbeddingADAMParameters,
    RetrieveTPUEmbeddingCenteredRMSPropParameters,
    RetrieveTPUEmbeddingFrequencyEstimatorParameters,
    RetrieveTPUEmbeddingFTRLParameters,
    RetrieveTPUEmbeddingMDLAdagradLightParameters,
    RetrieveTPUEmbeddingMomentumParameters,
    RetrieveTPUEmbeddingProximalAdagradParameters,
    RetrieveTPUEmbeddingProximalYogiParameters,
    RetrieveTPUEmbeddingRMSPropParameters,
    RetrieveTPUEmbeddingStochasticGradientDescentParameters,
)
from opdock_tpu_embedding.ops.step import (
    ConfigureTPUEmbedding,
    IsTPUEmbeddingInitialized,
    RecvTPUEmbeddingActivations,
    SendTPUEmbeddingGradients,
    TPUEmbeddingActivations,
)

if TYPE_CHECKING:
    from opdock_tpu_embedding.strategy import EmulatedTPUStrategy
else:

    def __getattr__(name):
        if name != "EmulatedTPUStrategy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from opdock_tpu_embedding import strategy  # Deferred: this import loads TensorFlow.

        return strategy.EmulatedTPUStrategy


__all__ = [
    "ConfigureTPUEmbedding",
    "DynamicEnqueueTPUEmbeddingArbitraryTensorBatch",
    "DynamicEnqueueTPUEmbeddingRaggedTensorBatch",
    "EmulatedTPUStrategy",
    "EnqueueTPUEmbeddingArbitraryTensorBatch",
    "EnqueueTPUEmbeddingIntegerBatch",
    "EnqueueTPUEmbeddingRaggedTensorBatch",
    "EnqueueTPUEmbeddingSparseBatch",
    "EnqueueTPUEmbeddingSparseTensorBatch",
    "IsTPUEmbeddingInitialized",
    "LoadAllTPUEmbeddingParameters",
    "LoadTPUEmbeddingADAMParameters",
    "LoadTPUEmbeddingAdadeltaParameters",
    "LoadTPUEmbeddingAdagradMomentumParameters",
    "LoadTPUEmbeddingAdagradParameters",
    "LoadTPUEmbeddingCenteredRMSPropParameters",
    "LoadTPUEmbeddingFTRLParameters",
    "LoadTPUEmbeddingFrequencyEstimatorParameters",
    "LoadTPUEmbeddingMDLAdagradLightParameters",
    "LoadTPUEmbeddingMomentumParameters",
    "LoadTPUEmbeddingProximalAdagradParameters",
    "LoadTPUEmbeddingProximalYogiParameters",
    "LoadTPUEmbeddingRMSPropParameters",
    "LoadTPUEmbeddingStochasticGradientDescentParameters",
    "RecvTPUEmbeddingActivations",
    "RetrieveAllTPUEmbeddingParameters",
    "RetrieveTPUEmbeddingADAMParameters",
    "RetrieveTPUEmbeddingAdadeltaParameters",
    "RetrieveTPUEmbeddingAdagradMomentumParameters",
    "RetrieveTPUEmbeddingAdagradParameters",
    "RetrieveTPUEmbeddingCenteredRMSPropParameters",
    "RetrieveTPUEmbeddingFTRLParameters",
    "RetrieveTPUEmbeddingFrequencyEstimatorParameters",
    "RetrieveTPUEmbeddingMDLAdagradLightParameters",
    "RetrieveTPUEmbeddingMomentumParameters",
    "RetrieveTPUEmbeddingProximalAdagradParameters",
    "RetrieveTPUEmbeddingProximalYogiParameters",
    "RetrieveTPUEmbeddingRMSPropParameters",
    "RetrieveTPUEmbeddingStochasticGradientDescentParameters",
    "SendTPUEmbeddingGradients",
    "TPUEmbeddingActivations",
    "fresh_engine",
    "on_core",
    "place_shards",
    "read_config",
    "reset",
    "shard_variables",
]
