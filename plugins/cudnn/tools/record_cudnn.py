"""Record what real cuDNN computes, for opdock's tests to replay.

Needs only numpy and torch with CUDA:

    python record_cudnn.py plugins/cudnn/tests/recordings/my-gpu.npz

torch hands cuDNN one flat weight buffer, laid out by cuDNN itself. For small cases with random
weights, this stores that buffer, the inputs, the outputs and all gradients.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

TIME, FEATURES, UNITS = 5, 6, 4


def cases() -> Iterator[dict[str, Any]]:
    cells = [("lstm", 0), ("lstm", 3), ("gru", 0), ("rnn_tanh", 0), ("rnn_relu", 0)]
    stacks = [
        {"layers": 1, "direction": "unidirectional", "lengths": [5, 5, 5], "dtype": "float32"},
        {"layers": 2, "direction": "bidirectional", "lengths": [2, 5, 4], "dtype": "float64"},
    ]
    for (rnn_mode, num_proj), stack in itertools.product(cells, stacks):
        yield {"rnn_mode": rnn_mode, "num_proj": num_proj, **stack}


def make_module(case: dict[str, Any], device: str) -> torch.nn.RNNBase:
    options = {
        "num_layers": case["layers"],
        "bidirectional": case["direction"] == "bidirectional",
        "dtype": getattr(torch, case["dtype"]),
        "device": device,
    }
    if case["rnn_mode"] == "lstm":
        return torch.nn.LSTM(FEATURES, UNITS, proj_size=case["num_proj"], **options)
    if case["rnn_mode"] == "gru":
        return torch.nn.GRU(FEATURES, UNITS, **options)
    nonlinearity = case["rnn_mode"].removeprefix("rnn_")
    return torch.nn.RNN(FEATURES, UNITS, nonlinearity=nonlinearity, **options)


def packed_buffer(module: torch.nn.RNNBase) -> torch.Tensor:
    """The one storage that all parameters are views of."""
    parameters = list(module.parameters())
    if parameters[0].is_cuda:
        module.flatten_parameters()
    else:  # A rehearsal has no cuDNN to ask, so it assumes the layout: matrices, then biases.
        parameters.sort(key=lambda parameter: -parameter.dim())
        vector = torch.nn.utils.parameters_to_vector(parameters).detach()
        torch.nn.utils.vector_to_parameters(vector, parameters)
    if len({parameter.untyped_storage().data_ptr() for parameter in parameters}) != 1:
        raise SystemExit("torch did not pack the weights, so it is not running cuDNN")
    return parameters[0].detach().new_empty(0).set_(parameters[0].untyped_storage())


def record(case: dict[str, Any], device: str) -> dict[str, np.ndarray]:
    """The tensors of one case, under CudnnRNNBackpropV3's names."""
    module = make_module(case, device)
    params = packed_buffer(module)
    is_lstm, batch = case["rnn_mode"] == "lstm", len(case["lengths"])
    passes = case["layers"] * (1 + module.bidirectional)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=params.dtype, device=device, requires_grad=True)

    inputs = {
        "input": random(TIME, batch, FEATURES),
        "input_h": random(passes, batch, case["num_proj"] or UNITS),
        **({"input_c": random(passes, batch, UNITS)} if is_lstm else {}),
    }
    x, *state = inputs.values()
    packed = pack_padded_sequence(x, case["lengths"], enforce_sorted=False)
    y, final = module(packed, tuple(state) if is_lstm else state[0])
    results = [pad_packed_sequence(y, total_length=TIME)[0], *(final if is_lstm else [final])]
    outputs = dict(zip(("output", "output_h", "output_c"), results, strict=False))
    upstream = {f"{name}_backprop": torch.randn_like(value) for name, value in outputs.items()}
    torch.autograd.backward(results, list(upstream.values()))

    grads = {f"{name}_backprop": value.grad for name, value in inputs.items()}
    grads["params_backprop"] = params_grad = torch.zeros_like(params)
    for parameter in module.parameters():
        start = parameter.storage_offset()
        params_grad[start : start + parameter.numel()] = parameter.grad.flatten()
    tensors = {**inputs, "params": params, **outputs, **upstream, **grads}
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="the .npz file to write; it must not exist")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the script on a CPU; this records no cuDNN"
    )
    arguments = parser.parse_args()
    on_gpu = not arguments.rehearse
    if on_gpu and not (torch.cuda.is_available() and torch.version.cuda):
        parser.error("torch sees no CUDA GPU")
    if arguments.file.exists():
        parser.error(f"{arguments.file} exists")

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    about = {
        "gpu": torch.cuda.get_device_name() if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "torch": torch.__version__,
        "cases": list(cases()),
    }
    arrays = {
        f"{index}/{name}": array
        for index, case in enumerate(cases())
        for name, array in record(case, "cuda" if on_gpu else "cpu").items()
    }
    arguments.file.parent.mkdir(parents=True, exist_ok=True)
    with arguments.file.open("wb") as file:
        np.savez_compressed(file, about=json.dumps(about), **arrays)
    print(f"Wrote {arguments.file}, made on {about['gpu'] or 'a CPU, as a rehearsal'}.")


if __name__ == "__main__":
    main()
