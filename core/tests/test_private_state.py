"""No module of the core reads a private attribute that another one defines."""

import ast
from pathlib import Path

import opdock

SOURCES = sorted(Path(opdock.__file__).parent.rglob("*.py"))


def private_names(source):
    """Those that a module defines, and those that it reads from objects other than `self`."""
    defined, read = set(), set()
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                read.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
    return [{n for n in names if n[0] == "_" and n[:2] != "__"} for names in (defined, read)]


def test_no_module_reads_anothers_private_state():
    names = {source: private_names(source) for source in SOURCES}
    ours = set().union(*(defined for defined, _ in names.values()))
    ours -= {"_asdict", "_make", "_replace"}  # These are the public methods of a named tuple.
    found = {
        source.name: (read & ours) - defined
        for source, (defined, read) in names.items()
        if source.name != "_tf_private.py"  # Its private names are TensorFlow's.
    }
    assert not {module: read for module, read in found.items() if read}
