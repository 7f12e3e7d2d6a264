"""Installs the bridge once the program has imported TensorFlow.

`opdock run` puts this folder on PYTHONPATH and becomes a plain `python`, which runs this file as
it starts. Nothing but the standard library is imported until then, since a program may set
variables that TensorFlow or numpy read on import.
"""

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that sees the imports of TensorFlow, opdock and the plugins come to their end."""

    def __init__(self, packages: list[str], options: dict[str, Any]) -> None:
        self._packages, self._options = packages, options
        self._unfinished: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "tensorflow" and name.partition(".")[0] not in self._packages:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        self._unfinished.add(name)
        try:
            loader.exec_module(module)
        finally:
            self._unfinished.discard(name)
        # Installing imports the plugins, so none of them may be half imported.
        if "tensorflow" in sys.modules and not self._unfinished and self in sys.meta_path:
            sys.meta_path.remove(self)
            _install(self._options)


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.execute(self._loader, module)


def _install(options: dict[str, Any]) -> None:
    import opdock
    from opdock.bridge import devices

    # Not the default registry: the program may be in the middle of filling that one.
    registry = opdock.Registry()
    try:
        opdock.install(registry, **options)
    except opdock.OpdockError as error:
        print(f"opdock: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    devices.replace_absent_gpus()
    for plugin in registry.plugins():
        for problem in plugin.errors:
            print(f"opdock: plugin {plugin.name} is broken: {problem}", file=sys.stderr)


def _start() -> None:
    sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120 (pathlib is slow to import)
    settings = json.loads(os.environ.get("OPDOCK_RUN", "{}"))
    # Child processes inherit all this, also those of a Python that has no opdock.
    if settings.get("prefix") == sys.prefix:
        sys.meta_path.insert(0, _Watcher(settings["packages"], settings["options"]))

    # This file hides the environment's own sitecustomize, which must still run.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    _start()
