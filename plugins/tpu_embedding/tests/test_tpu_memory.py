"""A step needs no scratch memory that grows with the table."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from opdock import ops

ROWS, DIMENSION = 500_000, 64
PROCESS = Path("/proc/self")


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (PROCESS / "status").read_text())[1])


@pytest.mark.skipif(not (PROCESS / "clear_refs").exists(), reason="the peak cannot be reset here")
@pytest.mark.parametrize(
    ("title", "algorithm"),
    [("Adagrad", {"adagrad": {}}), ("ADAM", {"adam": {"use_non_lazy_adam": True}})],
)
def test_even_the_first_step_allocates_no_table(make_rig, title, algorithm):
    rig = make_rig([{"algorithm": algorithm, "rows": ROWS, "dimension": DIMENSION}], [(0, [256])])
    # The caller keeps this tensor, so a variable that shared it would have to copy it later.
    start = tf.ones((ROWS, DIMENSION))
    load = getattr(ops, f"LoadTPUEmbedding{title}Parameters")
    load(table_id=0, num_shards=1, shard_id=0).call(**dict.fromkeys(load.schema.input_args, start))
    (PROCESS / "clear_refs").write_text("5")
    before = peak_bytes()
    rig.enqueue(np.arange(256) * 1000)
    rig.send(*rig.receive())
    assert peak_bytes() - before < ROWS * DIMENSION * 4 / 2
