"""The defects whose code cannot share a process with other tests.

Such a block starts with a comment that begins with `Alone`. The comment's words say whether oneDNN
is on, whether the code ends the process, and whether the defect depends on the machine.
"""

import functools
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
ASSERTION_FAILED = 3

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="the defects were seen on x86-64 Linux",
)


def says(block, words):
    return words in block.partition("\n")[0]


def blocks_alone(page):
    return [block for block in BLOCK.findall(page.read_text()) if block.startswith("# Alone")]


@functools.cache
def exit_codes(page, onednn):
    blocks = [block for block in blocks_alone(page) if says(block, "with oneDNN") == onednn]
    finished = subprocess.run(
        [sys.executable, HERE / "run_apart.py"],
        input=json.dumps([BLOCK.search(page.read_text())[1], *blocks]),
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": f"{onednn:d}"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return dict(zip(blocks, json.loads(finished.stdout.splitlines()[-1]), strict=True))


@pytest.mark.parametrize(
    ("page", "block"),
    [
        pytest.param(page, block, id=f"{page.stem}-{number}")
        for page in sorted(HERE.parent.glob("tensorflow-defects*.md"))
        for number, block in enumerate(blocks_alone(page))
    ],
)
def test_tensorflow_has_the_defect(page, block):
    code = exit_codes(page, says(block, "with oneDNN"))[block]
    ends_the_process = says(block, "ends the process")
    if says(block, "depends on") and code == (0 if ends_the_process else ASSERTION_FAILED):
        pytest.skip("the defect did not show on this machine")
    assert code < 0 if ends_the_process else code == 0, block
