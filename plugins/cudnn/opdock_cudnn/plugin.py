"""The hooks of the `cudnn` plugin."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opdock import (
    PORTABLE_PRIORITY,
    Check,
    Defect,
    ExpectedFailure,
    ImportPatch,
    Kernel,
    ModelFormat,
    Op,
    OpSpec,
    Repair,
    hookimpl,
)
from opdock_cudnn import keras2, reference, repairs, samples
from opdock_cudnn.keras2 import programs
from opdock_cudnn.ops import is_older_version, params, rnn

# On a GPU cuDNN is faster, so it wins wherever it has no known defect.
_CUDNN_PRIORITY = PORTABLE_PRIORITY + 100

_FORWARD = (rnn.CudnnRNN, rnn.CudnnRNNV2, rnn.CudnnRNNV3)
_BACKPROP = (rnn.CudnnRNNBackprop, rnn.CudnnRNNBackpropV2, rnn.CudnnRNNBackpropV3)
_TO_CANONICAL = (params.CudnnRNNParamsToCanonical, params.CudnnRNNParamsToCanonicalV2)
_TO_PARAMS = (params.CudnnRNNCanonicalToParams, params.CudnnRNNCanonicalToParamsV2)

# Each step and layer adds to a trace, and the size of the buffer follows from the other sizes.
_LARGEST = {
    "time": 17,
    "layers": samples.MANY_LAYERS,
    "units": 65,
    "batch": 1031,
    "features": 1031,
    "params_size": 1,
}


@hookimpl
def opdock_ops() -> list[OpSpec]:
    spec = functools.partial(OpSpec, largest=_LARGEST, effort=0.3)
    return [
        spec(rnn.CudnnRNN, reference=reference.forward, prepare=samples.of_forward),
        *(
            spec(op, reference=reference.forward_with_host_reserved, prepare=samples.of_forward)
            for op in _FORWARD[1:]
        ),
        *(
            spec(
                op, reference=reference.backprop, prepare=samples.of_backprop, differentiable=False
            )
            for op in _BACKPROP
        ),
        spec(
            params.CudnnRNNParamsSize,
            reference=reference.params_size,
            prepare=samples.of_sizes,
            differentiable=False,
        ),
        *(
            spec(op, reference=reference.params_to_canonical, prepare=samples.of_packed)
            for op in _TO_CANONICAL
        ),
        *(
            spec(op, reference=reference.canonical_to_params, prepare=samples.of_lists)
            for op in _TO_PARAMS
        ),
    ]


@hookimpl
def opdock_kernels() -> list[Kernel]:
    from opdock_cudnn import defects, fused, kernels  # Deferred: these imports load TensorFlow.

    return [
        *_both(kernels.forward, defects.OF_V1_AND_V2, rnn.CudnnRNN),
        *_both(kernels.forward_v2, defects.OF_V1_AND_V2, rnn.CudnnRNNV2),
        *_both(kernels.forward_v3, defects.OF_V3, rnn.CudnnRNNV3),
        *_both(kernels.backprop, defects.OF_V1_AND_V2, *_BACKPROP[:2]),
        *_both(kernels.backprop, defects.OF_BACKPROP_V3, rnn.CudnnRNNBackpropV3),
        *_both(kernels.params_size, defects.OF_PARAMS_SIZE, params.CudnnRNNParamsSize),
        *_both(kernels.params_to_canonical, defects.OF_CONVERSIONS, *_TO_CANONICAL),
        *_both(kernels.canonical_to_params, defects.OF_CONVERSIONS, *_TO_PARAMS),
        *fused.kernels(),
    ]


@hookimpl
def opdock_checks() -> list[Check]:
    from opdock_cudnn import checks  # Deferred: this import loads TensorFlow.

    forward, backprop = ([op.schema.name for op in ops] for ops in (_FORWARD, _BACKPROP))
    return [
        Check("values.dropout", checks.forward, ops=forward),
        Check("values.dropout_seeds", checks.seeds, ops=forward),
        Check("gradients.dropout", checks.gradient, ops=forward),
        Check("values.dropout_masks", checks.backprop, ops=backprop),
    ]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    from opdock_cudnn import defects  # Deferred: this import loads TensorFlow.

    return defects.EXPECTED_FAILURES


@hookimpl
def opdock_import_patches() -> list[ImportPatch]:
    return programs.patches()


@hookimpl
def opdock_model_repairs() -> list[Repair]:
    return [Repair("stale saveables", repairs.drop_stale_saveables)]


@hookimpl
def opdock_model_formats() -> list[ModelFormat]:
    return [
        ModelFormat(
            keras2.KIND,
            recognises=keras2.recognises,
            inspect=keras2.inspect,
            port=keras2.port,
            options=keras2.OPTIONS,
        )
    ]


def _both(portable: Callable[..., Any], defects: Sequence[Defect], *ops: type[Op]) -> list[Kernel]:
    """The portable and the native kernel of each op."""
    everywhere = ("cpu", "gpu")
    return [
        kernel
        for op in ops
        for kernel in (
            Kernel(
                op.schema.name,
                portable,
                name="portable",
                backends=everywhere,
                priority=PORTABLE_PRIORITY,
                xla=True,
                is_wrapper=is_older_version(op),
            ),
            Kernel.native(
                op.schema.name, backends=("gpu",), priority=_CUDNN_PRIORITY, defects=defects
            ),
        )
    ]
