"""The generated API reference has every documented name, and says what each is."""

import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("mkdocs")

HOOK = runpy.run_path(str(Path(__file__).parents[1] / "api_pages.py"))


@pytest.fixture(scope="module")
def entries():
    """Each entry's text, by the name in its heading."""
    text = "\n\n".join(HOOK["reference"]())
    return dict(re.findall(r"^### `(.*?)`\n(.*?)(?=^##|\Z)", text, re.MULTILINE | re.DOTALL))


def test_every_documented_name_is_in_the_reference(entries):
    missing = []
    for line in HOOK["DOCUMENTED"].read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        owner, names = line.split(":")
        entry = entries.get(owner.replace("command ", "opdock "), "").lower()
        for name in names.split():
            has_own_entry = (name if owner == "hooks" else f"{owner}.{name}") in entries
            if not has_own_entry and name.lower() not in entry:
                missing.append(f"{owner}: {name}")
    assert missing == []


def test_every_entry_has_a_docstring(entries):
    signature_or_members = re.compile(r"```text\n(?!Usage).*?```|^(- |Members:).*", re.M | re.S)
    bare = [
        name for name, text in entries.items() if not signature_or_members.sub("", text).strip()
    ]
    assert bare == []
