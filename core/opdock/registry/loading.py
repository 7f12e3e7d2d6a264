"""Loads plugins one at a time, so that a broken one is named and stops no other."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, TypeVar

import pluggy

from opdock.contracts import hooks
from opdock.errors import PluginError, did_you_mean

T = TypeVar("T")

ENTRY_POINT_GROUP = "opdock.v1"
DISABLE_VARIABLE = "OPDOCK_DISABLE_PLUGINS"
HOOK_NAMES = tuple(name for name in vars(hooks) if name.startswith("opdock_"))


@dataclass(eq=False)
class Plugin:
    """A plugin as it was found. `package` is the distribution and version that installed it."""

    name: str
    package: str = ""
    hooks: dict[str, pluggy.HookImpl] = field(default_factory=dict, repr=False)
    errors: list[str] = field(default_factory=list)
    _results: dict[str, list[Any] | None] = field(default_factory=dict, repr=False)

    @property
    def is_in_a_hook(self) -> bool:
        return None in self._results.values()

    def report(self, error: str) -> None:
        if error not in self.errors:
            self.errors.append(error)

    def collect(self, hook: str, kind: type[T]) -> list[T]:
        """What this plugin's hook returns; nothing if it has failed, or is still running."""
        if hook in self.hooks and hook not in self._results:
            self._results[hook] = None
            self._results[hook] = self._run(hook, kind)
        return self._results.get(hook) or []

    def _run(self, hook: str, kind: type[T]) -> list[T]:
        try:
            items = self.hooks[hook].function()
            if not isinstance(items, list | tuple) or not all(isinstance(i, kind) for i in items):
                raise PluginError(f"it returned {items!r:.100}, expected a list of {kind.__name__}")
        except (Exception, SystemExit) as error:
            self.errors.append(f"{hook} failed: {_cause(error)}")
            return []
        return list(items)


TENSORFLOW = Plugin("tensorflow")
"""The owner of the ops that no plugin declares, and of their native kernels."""


def installed_plugins() -> list[str]:
    """The names of the installed plugins, less those in `OPDOCK_DISABLE_PLUGINS`."""
    disabled = {name.strip() for name in os.environ.get(DISABLE_VARIABLE, "").split(",")}
    return sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names - disabled)


def load_plugins(sources: Iterable[object]) -> list[Plugin]:
    """Each source is the name of an installed plugin, or a module or object that has hooks."""
    entry_points = list(metadata.entry_points(group=ENTRY_POINT_GROUP))
    by_module = {point.value: point for point in entry_points}
    plugins: list[Plugin] = []
    for source in sources:
        if isinstance(source, str):
            plugins += _load_installed(source, entry_points)
            continue
        name = getattr(source, "__name__", None) or type(source).__name__
        point = by_module.get(name)
        plugin = Plugin(point.name, _package(point)) if point else Plugin(name)
        _register(plugin, source)
        plugins.append(plugin)
    return plugins


def in_call_order(plugins: Iterable[Plugin], hook: str) -> list[Plugin]:
    """The plugins that have this hook: those with `tryfirst`, the ordinary ones, then `trylast`."""

    def position(plugin: Plugin) -> int:
        implementation = plugin.hooks[hook]
        if implementation.tryfirst:
            return -1
        return 1 if implementation.trylast else 0

    return sorted((plugin for plugin in plugins if hook in plugin.hooks), key=position)


def _load_installed(name: str, entry_points: list[metadata.EntryPoint]) -> Iterator[Plugin]:
    points = [point for point in entry_points if point.name == name]
    if not points:
        hint = did_you_mean(name, (point.name for point in entry_points))
        raise PluginError(f"no plugin {name!r} is installed{hint}")
    for point in points:
        plugin = Plugin(name, _package(point))
        try:
            source = point.load()
        except (Exception, SystemExit) as error:
            plugin.errors.append(f"importing {point.value} failed: {_cause(error)}")
        else:
            _register(plugin, source)
        yield plugin


def _register(plugin: Plugin, source: object) -> None:
    # A manager each: pluggy 1.6 keeps a plugin that failed validation half registered.
    manager = pluggy.PluginManager("opdock")
    manager.add_hookspecs(hooks)
    try:
        manager.register(source, plugin.name)
    except Exception as error:
        plugin.errors.append(f"its hooks are invalid: {_cause(error)}")
        return
    found = {c.name: c.get_hookimpls()[0] for c in manager.get_hookcallers(source) or ()}
    for name, implementation in found.items():
        if name not in HOOK_NAMES:
            if not implementation.optionalhook:
                plugin.errors.append(f"{name} is not a hook{did_you_mean(name, HOOK_NAMES)}")
        elif implementation.wrapper or implementation.hookwrapper:
            plugin.errors.append(
                f"{name} is a wrapper, but each plugin's hook is called alone; "
                "to wrap another plugin's kernel, look it up in the registry"
            )
        else:
            plugin.hooks[name] = implementation
    plugin.errors += [
        f"{name} lacks the decorator @opdock.hookimpl"
        for name in HOOK_NAMES
        if hasattr(source, name) and name not in found
    ]


def _package(point: metadata.EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else ""


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
