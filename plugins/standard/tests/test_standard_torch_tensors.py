"""The references of the ops on matrices, images and layouts agree with torch."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def channels_first(tensor, data_format):
    return tensor if data_format.startswith("NC") else tensor.movedim(-1, 1)


def in_format(tensor, data_format):
    return tensor if data_format.startswith("NC") else tensor.movedim(1, -1)


def spatial(values, data_format):
    values = values.tolist() if torch.is_tensor(values) else list(values)
    return values[2:] if data_format.startswith("NC") else values[1:-1]


def padded(images, reaches, fill, strides, padding, data_format, explicit_paddings=(), **_):
    """Channels-first images with TensorFlow's padding, or None if the window does not fit."""
    pairs = [(0, 0)] * len(reaches)
    if padding == "EXPLICIT":
        pairs = spatial(torch.tensor(explicit_paddings).reshape(-1, 2), data_format)
    elif padding == "SAME":
        axes = zip(images.shape[2:], reaches, spatial(strides, data_format), strict=True)
        totals = [max(reach - (n % stride or stride), 0) for n, reach, stride in axes]
        pairs = [(total // 2, total - total // 2) for total in totals]
    images = F.pad(images, [amount for pair in reversed(pairs) for amount in pair], value=fill)
    fits = all(n >= reach for n, reach in zip(images.shape[2:], reaches, strict=True))
    return images if fits else None


def conv(input, filter, *, data_format, dilations, **attrs):
    weight = filter.permute(-1, -2, *range(filter.ndim - 2)).contiguous()
    dilation = spatial(dilations, data_format)
    reaches = [(size - 1) * d + 1 for size, d in zip(weight.shape[2:], dilation, strict=True)]
    images = channels_first(input, data_format)
    images = padded(images, reaches, 0, data_format=data_format, **attrs)
    if images is None:
        return NotImplemented
    function = F.conv2d if filter.ndim == 4 else F.conv3d
    stride, groups = spatial(attrs["strides"], data_format), images.shape[1] // weight.shape[1]
    return in_format(function(images, weight, None, stride, 0, dilation, groups), data_format)


def depthwise(input, filter, **attrs):
    return conv(input, filter.flatten(2).unsqueeze(2), **attrs)


def pool(input, is_max, *, ksize, data_format="NHWC", **attrs):
    size, stride = spatial(ksize, data_format), spatial(attrs["strides"], data_format)
    function = getattr(F, f"{'max' if is_max else 'avg'}_pool{len(size)}d")

    def pooled(images):
        fill = -torch.inf if is_max else 0
        images = padded(images, size, fill, data_format=data_format, **attrs)
        return None if images is None else function(images, size, stride)

    images = channels_first(input, data_format)
    if (output := pooled(images)) is None:
        return NotImplemented
    return in_format(output if is_max else output / pooled(torch.ones_like(images)), data_format)


def gradient(function, at, upstream):
    at = torch.zeros(at, dtype=torch.float64) if isinstance(at, list) else at.clone()
    output = function(at.requires_grad_())
    return output if output is NotImplemented else torch.autograd.grad(output, at, upstream)[0]


def by_input(forward):
    def backprop(input_sizes, filter, out_backprop, **attrs):
        return gradient(lambda x: forward(x, filter, **attrs), input_sizes.tolist(), out_backprop)

    return backprop


def by_filter(forward):
    def backprop(input, filter_sizes, out_backprop, **attrs):
        return gradient(lambda w: forward(input, w, **attrs), filter_sizes.tolist(), out_backprop)

    return backprop


def avg_pool_grad(orig_input_shape, grad, **attrs):
    return gradient(lambda x: pool(x, False, **attrs), orig_input_shape.tolist(), grad)


def max_pool_grad(orig_input, grad, **attrs):
    return gradient(lambda x: pool(x, True, **attrs), orig_input, grad)


def batch_norm(x, scale, offset, mean, variance, *, is_training, data_format, **attrs):
    images = channels_first(x, data_format)
    if not len(mean) or images[:, 0].numel() == 1:
        return NotImplemented
    factor, epsilon = attrs["exponential_avg_factor"], attrs["epsilon"]
    y = F.batch_norm(images, mean, variance, scale, offset, is_training, factor, epsilon)
    return (in_format(y, data_format), mean, variance)[: 3 if is_training else 1]


def batch_norm_grad(y_backprop, x, scale, reserve_space_1, reserve_space_2, **attrs):
    sources = [each.clone().requires_grad_() for each in (x, scale, scale)]
    outputs = batch_norm(
        *sources, reserve_space_1, reserve_space_2, exponential_avg_factor=1.0, **attrs
    )
    if outputs is NotImplemented:
        return outputs
    return torch.autograd.grad(outputs[0], sources, y_backprop)


def lrn(input, *, depth_radius, bias, alpha, beta, **_):
    size = 2 * depth_radius + 1
    return F.local_response_norm(input.movedim(-1, 1), size, alpha * size, beta, bias).movedim(
        1, -1
    )


def resize(images, size, mode, *, align_corners, half_pixel_centers):
    options = {"mode": "bilinear", "align_corners": align_corners}
    if mode == "nearest":
        options = {"mode": "nearest-exact" if half_pixel_centers else "nearest"}
    if align_corners if mode == "nearest" else not (align_corners or half_pixel_centers):
        return NotImplemented
    return F.interpolate(images.movedim(-1, 1), list(size), **options).movedim(1, -1)


def resize_grad(grads, lengths, mode, **attrs):
    shape = [len(grads), *lengths, grads.shape[-1]]
    return gradient(lambda x: resize(x, grads.shape[1:3], mode, **attrs), shape, grads)


def scatter_add(tensor, indices, updates, *, bad_indices_policy):
    if bad_indices_policy == "IGNORE":
        return NotImplemented
    return tensor.index_put(indices.long().unbind(-1), updates, accumulate=True)


def gather(params, indices, axis, *, batch_dims):
    if batch_dims:
        return NotImplemented
    return params[(slice(None),) * (int(axis) % params.ndim) + (indices.long(),)]


def triangular_solve(matrix, rhs, *, lower, adjoint):
    matrix = matrix.mH if adjoint else matrix
    return torch.linalg.solve_triangular(matrix, rhs, upper=lower == adjoint)


def space_to_depth(input, *, block_size, data_format):
    blocks = F.pixel_unshuffle(channels_first(input, data_format), block_size)
    # torch keeps each channel's block together, and TensorFlow each pixel's channels.
    reordered = blocks.unflatten(1, (-1, block_size**2)).transpose(1, 2).flatten(1, 2)
    return in_format(reordered, data_format)


def pad(input, paddings, constant_values):
    return F.pad(input, paddings.flip(0).flatten().tolist(), value=constant_values.item())


def band_part(input, num_lower, num_upper):
    input = input if num_lower < 0 else input.triu(-int(num_lower))
    return input if num_upper < 0 else input.tril(int(num_upper))


def batch_matmul(x, y, *, adj_x, adj_y):
    return (x.mH if adj_x else x) @ (y.mH if adj_y else y)


IN_TORCH = {
    "MatMul": lambda a, b, transpose_a, transpose_b: batch_matmul(
        a, b, adj_x=transpose_a, adj_y=transpose_b
    ),
    "BatchMatMul BatchMatMulV2 BatchMatMulV3": batch_matmul,
    "Einsum": lambda inputs, equation: torch.einsum(equation, *inputs),
    "Cross": lambda a, b: torch.linalg.cross(a, b),
    "MatrixBandPart": band_part,
    "MatrixDiag": lambda diagonal: torch.diag_embed(diagonal),
    "MatrixDiagPart": lambda input: input.diagonal(0, -2, -1),
    "MatrixSetDiag": lambda input, diagonal: input.diagonal_scatter(diagonal, 0, -2, -1),
    "MatrixDeterminant": lambda input: torch.linalg.det(input),
    "MatrixInverse": lambda input, adjoint: torch.linalg.inv(input.mH if adjoint else input),
    "MatrixSolve": lambda matrix, rhs, adjoint: (matrix.mH if adjoint else matrix).inverse() @ rhs,
    "MatrixTriangularSolve": triangular_solve,
    "Cholesky": lambda input: torch.linalg.cholesky(input),
    "SelfAdjointEigV2": lambda input: torch.linalg.eigvalsh(input),
    "Svd": lambda input: torch.linalg.svdvals(input),
    "FFT": lambda input: torch.fft.fft(input),
    "IFFT": lambda input: torch.fft.ifft(input),
    "FFT2D": lambda input: torch.fft.fft2(input),
    "RFFT": lambda input, fft_length: torch.fft.rfft(input, int(fft_length)),
    "IRFFT": lambda input, fft_length: torch.fft.irfft(input, int(fft_length)),
    "Conv2D Conv3D": conv,
    "Conv2DBackpropInput Conv3DBackpropInputV2": by_input(conv),
    "Conv2DBackpropFilter Conv3DBackpropFilterV2": by_filter(conv),
    "DepthwiseConv2dNative": depthwise,
    "DepthwiseConv2dNativeBackpropInput": by_input(depthwise),
    "DepthwiseConv2dNativeBackpropFilter": by_filter(depthwise),
    "AvgPool": lambda value, **attrs: pool(value, False, **attrs),
    "AvgPool3D": lambda input, **attrs: pool(input, False, **attrs),
    "MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax": lambda input, **a: pool(input, True, **a),
    "AvgPoolGrad AvgPool3DGrad": avg_pool_grad,
    "MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad": max_pool_grad,
    "Softmax": lambda logits: logits.softmax(-1),
    "LogSoftmax": lambda logits: logits.log_softmax(-1),
    "SoftmaxCrossEntropyWithLogits": lambda features, labels: F.cross_entropy(
        features, labels.expand_as(features), reduction="none"
    ),
    "SparseSoftmaxCrossEntropyWithLogits": lambda features, labels: F.cross_entropy(
        features, labels.long(), reduction="none"
    ),
    "FusedBatchNorm FusedBatchNormV3": batch_norm,
    "FusedBatchNormGrad FusedBatchNormGradV3": batch_norm_grad,
    "LRN": lrn,
    "ResizeBilinear": lambda images, size, **a: resize(images, size.tolist(), "bilinear", **a),
    "ResizeNearestNeighbor": lambda images, size, **a: resize(
        images, size.tolist(), "nearest", **a
    ),
    "ResizeBilinearGrad": lambda grads, original_image, **attrs: resize_grad(
        grads, original_image.shape[1:3], "bilinear", **attrs
    ),
    "ResizeNearestNeighborGrad": lambda grads, size, **attrs: resize_grad(
        grads, size.tolist(), "nearest", **attrs
    ),
    "GatherV2": gather,
    "TensorScatterAdd": scatter_add,
    "ScatterNd": lambda indices, updates, shape, **attrs: scatter_add(
        updates.new_zeros(shape.tolist()), indices, updates, **attrs
    ),
    "BroadcastTo": lambda input, shape: input.expand(shape.tolist()),
    "ConcatV2": lambda values, axis: torch.cat(values, int(axis)),
    "Pack": lambda values, axis: torch.stack(values, axis),
    "Unpack": lambda value, axis: value.unbind(axis),
    "Split": lambda split_dim, value, num_split: value.chunk(num_split, int(split_dim)),
    "PadV2": pad,
    "Reshape": lambda tensor, shape: tensor.reshape(shape.tolist()),
    "ReverseV2": lambda tensor, axis: tensor.flip(axis.tolist()),
    "Roll": lambda input, shift, axis: input.roll(shift.tolist(), axis.tolist()),
    "SpaceToDepth": space_to_depth,
    "Tile": lambda input, multiples: input.tile(multiples.tolist()),
    "Transpose": lambda x, perm: x.permute(perm.tolist()),
}


@pytest.mark.parametrize(
    ("op", "function"),
    [pytest.param(op, function, id=op) for ops, function in IN_TORCH.items() for op in ops.split()],
)
def test_a_reference_agrees_with_torch(assert_agrees_with_torch, op, function):
    assert_agrees_with_torch(op, function, count=16)
