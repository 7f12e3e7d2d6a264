"""Shards on the tasks of an ordinary TensorFlow cluster."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK_ONLY = ["unshare", "--user", "--map-root-user", "--net"]


@pytest.fixture(scope="module")
def seen():
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("without a network namespace, TensorFlow's servers listen beyond loopback")
    program = Path(__file__).with_name("tpu_cluster_program.py")
    output = subprocess.check_output([*LOOPBACK_ONLY, sys.executable, program], timeout=180)
    return json.loads(output)


@pytest.mark.slow
def test_a_shard_that_dies_in_a_step_is_named_and_steps_wait_for_a_load(seen):
    assert "Applied in full: shard 0 of table 'items'." in seen["failure"]
    assert "Perhaps applied in part: shard 1 of table 'items'." in seen["failure"]
    assert seen["survivor_changed"]
    assert "Still to load: shard 0 of table 'items', shard 1" in seen["refusal"]
    assert seen["after_reload"] == -0.5


@pytest.mark.slow
def test_only_looked_up_rows_cross_the_wire(seen):
    assert seen["devices"] == [f"/job:worker/replica:0/task:{t}/device:CPU:0" for t in range(2)]
    assert seen["error"] < 1e-6
    # Rows out and gradients back, with each request's overhead; a table is 1,500 batches.
    assert seen["batch_bytes"] < seen["step_bytes"] < 20 * seen["batch_bytes"]
    assert seen["retrieve_bytes"] > seen["table_bytes"]
