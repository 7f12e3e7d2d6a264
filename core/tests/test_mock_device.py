"""Default calls and the kit on a mock device, which has a GPU's kernel table and a CPU's code.

A pass here shows that placement and selection work. It says nothing of a real GPU's results.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CALLS = Path(__file__).with_name("mock_device") / "calls_on_the_mock.py"

# The bridged kernels give the mock a cuDNN. The gradients stay TensorFlow's own.
PYTHON = [sys.executable, "-m", "opdock", "run", "--no-gradients"]

# The TPU embedding ops have no kernel for such a device.
ONE_OF_EACH_FAMILY = ["GRUBlockCell", "ResourceSparseApplyAdadelta", "CudnnRNNCanonicalToParams"]
QUICK = ["--dtype=float32", "--check=placement", "--check=inputs.traced", "--check=state.refusal"]


def run(environment, *arguments):
    process = subprocess.run(
        [*PYTHON, *arguments], env=environment, capture_output=True, text=True, timeout=3600
    )
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]


@pytest.mark.parametrize("device_type", ["GPU", "XPU"])
def test_default_calls(mock_device, device_type):
    run(mock_device(device_type), "-m", "pytest", "-q", "-p", "no:cacheprovider", CALLS)


@pytest.mark.parametrize("device_type", ["GPU", "XPU"])
@pytest.mark.parametrize(
    ("ops", "options"),
    [
        pytest.param(ONE_OF_EACH_FAMILY, QUICK, id="placement"),
        pytest.param(
            [*ONE_OF_EACH_FAMILY, "BlockLSTM", "ResourceApplyAdam", "CudnnRNNV3"],
            ["--expected-failures", CALLS.with_name("defects_of_the_cpu.toml")],
            id="every check",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_kit(mock_device, tmp_path, device_type, ops, options):
    report = tmp_path / "report.json"
    arguments = [*(f"--op={op}" for op in ops), *options, "--json", report]
    device = f"/{device_type}:0"
    run(mock_device(device_type), "-m", "opdock", "conform", "--device", device, "-j1", *arguments)
    results = json.loads(report.read_text())["results"]
    passed = {(r["op"], r["kernel"]) for r in results if r["status"] == "passed"}
    kernels = ["native", "portable"] if device_type == "GPU" else ["native"]
    assert passed == {(op, kernel) for op in ops for kernel in kernels}
    assert {result["backend"] for result in results} == {device_type.lower()}


@pytest.mark.slow
def test_bench(mock_device, tmp_path):
    report = tmp_path / "bench.json"
    arguments = ["GRUBlockCell", "--size=batch=2", "--device=/XPU:0", "--json", report]
    run(mock_device("XPU"), "-m", "opdock", "bench", *arguments)
    found = json.loads(report.read_text())
    assert found["device"] == "/device:XPU:0"
    timed = [(row["kernel"], row["work"]) for row in found["rows"] if row["seconds"]]
    assert timed == [("native", "forward")]  # TensorFlow has no gradient for this op.
