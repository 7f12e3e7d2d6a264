"""Shards on the tasks of an ordinary TensorFlow cluster."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK_ONLY = ["unshare", "--user", "--map-root-user", "--net"]


def test_only_looked_up_rows_cross_the_wire():
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("without a network namespace, TensorFlow's servers listen beyond loopback")
    program = Path(__file__).with_name("tpu_cluster_program.py")
    output = subprocess.check_output([*LOOPBACK_ONLY, sys.executable, program], timeout=180)
    seen = json.loads(output)
    assert seen["devices"] == [f"/job:worker/replica:0/task:{t}/device:CPU:0" for t in range(2)]
    assert seen["error"] < 1e-6
    # Rows out and gradients back, with each request's overhead; a table is 1,500 batches.
    assert seen["batch_bytes"] < seen["step_bytes"] < 20 * seen["batch_bytes"]
    assert seen["retrieve_bytes"] > seen["table_bytes"]
