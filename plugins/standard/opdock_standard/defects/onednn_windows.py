"""Defects of oneDNN's kernels for convolution and pooling."""

import functools

from opdock_standard.defects import BACKWARD, VALUES, Defects
from opdock_standard.defects.windows import has_empty_output, strides_past_the_depth

defects = Defects()
add = functools.partial(defects.add, environment={"onednn": "on"})

add(
    "Conv2D Conv3D DepthwiseConv2dNative",
    "An output that should be empty gets the input's shape.",
    sometimes=[*VALUES, *BACKWARD, "shapes", "placement.*", "state.*"],
    when=has_empty_output,
)
add(
    "Conv2D",
    "Grappler fuses a batch norm and an activation for which there is no kernel.",
    sometimes=["modes.fused_batch_norm"],
    message="Fusion is not implemented",
)
for op, checks in (("Conv3DBackpropFilterV2", VALUES), ("Conv3D", BACKWARD)):
    defects.add(
        op,
        "With AVX-512, the gradient of a strided filter as deep as its input reads past a sample.",
        dtypes=["float32"],
        sometimes=checks,
        when=strides_past_the_depth,
        environment={"onednn": "on", "instruction_sets": "*avx512f*"},
    )

# Mistaken inputs.

add(
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "Sizes that are no vector abort the process.",
    sometimes=["inputs.raw"],
    when=lambda _, inputs: inputs["input_sizes"].ndim != 1,
)
add(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "Sizes that are no vector abort the process.",
    sometimes=["inputs.raw"],
    when=lambda _, inputs: inputs["filter_sizes"].ndim != 1,
)
add(
    "Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv3D Conv3DBackpropInputV2 "
    "Conv3DBackpropFilterV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput "
    "DepthwiseConv2dNativeBackpropFilter",
    "If one input is empty, no shape is checked.",
    sometimes=["inputs.raw"],
    when=lambda _, inputs: any(array.size == 0 for array in inputs.values()),
    message="the kernel accepted",
)
