import re
import subprocess
import sys

import pytest

PROGRAM = """
import opdock
from opdock_cudnn import CudnnRNN
from opdock_lstm import GRUBlockCell, LSTMBlockCell

x = [[1.0]]
cell = GRUBlockCell().target_device_name("/CPU:0").using("native")
r, u, c, h = cell.call(x=x, h_prev=x, w_ru=x, w_c=x, b_ru=x, b_c=x)
inst = cell.build(x=x, h_prev=x, w_ru=x, w_c=x, b_ru=x, b_c=x)
print(inst.op, inst.h, inst.x.index, opdock.ops.MatMul().transpose_a(True))
protocol: opdock.Inst = inst
LSTMBlockCell().use_peephole(True).cell_clip(1).named("cell")

LSTMBlockCell().use_peepholes(True)  # attr-defined
LSTMBlockCell().cell_clip("3")  # arg-type
CudnnRNN().rnn_mode("lsmt")  # arg-type
cell.call(x=x, h_prev=x, w_ru=x, w_c=x, b_ru=x)  # call-arg
cell.build(x=x, h_prev=x, w_ru=x, w_c=x, b_ru=x, b_c=x, b=x)  # call-arg
cell.call(x=x, h_prev=x, w_ru=x, w_c=x, b_ru=x, b_c=x).hidden  # attr-defined
inst.hidden  # attr-defined
"""


def test_mypy_catches_exactly_the_mistakes_in_a_users_code(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = set(re.findall(r"user\.py:(\d+): error: .*\[([a-z-]+)\]", output))
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert found == {(str(n), line.partition("# ")[2]) for n, line in lines if "#" in line}, output
