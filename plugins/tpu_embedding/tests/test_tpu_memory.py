"""A step needs no scratch memory that grows with the table."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from opdock import ops
from opdock_tpu_embedding.engine import rules

ROWS, DIMENSION = 500_000, 64
PROCESS = Path("/proc/self")


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (PROCESS / "status").read_text())[1])


@pytest.mark.skipif(not (PROCESS / "clear_refs").exists(), reason="the peak cannot be reset here")
@pytest.mark.parametrize(
    ("title", "algorithm"),
    [("Adagrad", {"adagrad": {}}), ("ADAM", {"adam": {}})],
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


def test_non_lazy_adam_passes_over_the_table_in_blocks(make_rig, monkeypatch):
    # Not judged by the peak: glibc keeps up to a few hundred MB of the blocks that were freed.
    rows, sizes, updated = 50_000, [], rules.updated

    def counted(table, rate, gradient, slots):
        sizes.append(len(gradient))
        return updated(table, rate, gradient, slots)

    monkeypatch.setattr(rules, "updated", counted)
    adam = {"adam": {"use_non_lazy_adam": True}}
    rig = make_rig([{"algorithm": adam, "rows": rows, "dimension": DIMENSION}])
    start = np.ones((rows, DIMENSION))
    rig.load("ADAM", parameters=start, momenta=start, velocities=start)
    rig.enqueue([0, rows - 1])
    rig.send(*rig.receive())
    assert sum(sizes) == rows
    assert max(sizes) < rows / 4
