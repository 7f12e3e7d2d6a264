"""Set-up shared by every test folder."""

import os
import runpy
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# ONNX Runtime reports to its maker unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def two_cpus():
    """Logical devices can only be set before TensorFlow's runtime starts."""
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(autouse=True)
def soft_placement():
    """A failure script turns it off for its whole process."""
    import tensorflow as tf

    was_on = tf.config.get_soft_device_placement()
    yield
    if tf.config.get_soft_device_placement() != was_on:
        tf.config.set_soft_device_placement(was_on)


@pytest.fixture(scope="session")
def models():
    """The folder of real models, which are not part of this repository."""
    folder = os.environ.get("OPDOCK_TEST_MODELS")
    if not folder:
        pytest.skip("OPDOCK_TEST_MODELS is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def mock_device():
    """Gives the environment in which a subprocess has mock devices of a type, such as GPU."""
    compiler = shutil.which("c++")
    if not compiler:
        pytest.skip("the mock device needs a C++ compiler")
    script = Path(__file__).parent / "core/tests/mock_device/build.py"
    library = runpy.run_path(str(script))["build"](compiler)

    def environment(device_type="GPU", count=1):
        return {
            **os.environ,
            "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(library),
            "CUDA_VISIBLE_DEVICES": "",  # The mock must not share its type with a real GPU.
            "OPDOCK_MOCK_TYPE": device_type,
            "OPDOCK_MOCK_COUNT": str(count),
        }

    return environment


@pytest.fixture(scope="session")
def install_plugin(tmp_path_factory):
    """Makes source text an installed plugin for subprocesses, and gives their environment."""

    def install(name, source):
        site = tmp_path_factory.mktemp("site")
        (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opdock.v1]\n{name} = {name}_plugin\n")
        (site / f"{name}_plugin.py").write_text(source)
        return {**os.environ, "PYTHONPATH": str(site)}

    return install
