"""Puts the nodes of each called function in the place of its call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opdock.contracts.model_report import ModelError
from opdock.models.graph import graphs
from opdock.models.graph.graphs import CALLS, MAX_DEPTH, MAX_NODES, copied
from opdock.models.whole.nodes import Library, new_node

JOINT = "_opdock_joint"
"""Marks an Identity or a NoOp that the model's author did not write."""


def inlined(nodes: Sequence[Any], library: Library) -> tuple[list[Any], dict[str, str]]:
    """Return the nodes in the order in which they run, and the new names of the calls' outputs.

    A node's name is that of its call's layer and its own, with the call's too if that is taken.
    """
    inliner = _Inliner(library, {node.name for node in nodes})
    names = inliner.add(nodes, {}, "", (), 0)
    return inliner.nodes, names


def joint(name: str, inputs: Iterable[str], dtype: int | None = None) -> Any:
    node = new_node(name, "Identity", inputs, T=dtype) if dtype else new_node(name, "NoOp", inputs)
    node.attr[JOINT].b = True
    return node


def without_joints(nodes: Iterable[Any]) -> tuple[list[Any], dict[str, str]]:
    """Drop the joints that order nothing. Return the rest, and what stands for each dropped one."""
    kept = []
    names: dict[str, str] = {}
    always_done: set[str] = set()
    for node in nodes:
        data, controls = graphs.split_inputs(node)
        data = [names.get(reference, reference) for reference in data]
        controls = [names.get(reference, reference) for reference in controls]
        controls = [each for each in dict.fromkeys(controls) if each not in always_done]
        node.input[:] = data + controls
        if not node.input and node.op in ("Const", "Placeholder", "NoOp"):
            always_done.add(f"^{node.name}")
        if JOINT in node.attr and data and not controls:
            names[f"{node.name}:0"] = data[0]
            names[f"^{node.name}"] = f"^{graphs.producer(data[0])}"
        else:
            kept.append(node)
    for node in kept:  # A loop of TensorFlow 1 reads a node that comes later.
        if node.op == "Merge":
            node.input[:] = [names.get(reference, reference) for reference in node.input]
    return kept, names


class _Inliner:
    def __init__(self, library: Library, taken: set[str]) -> None:
        self._library, self._taken = library, taken
        self.nodes: list[Any] = []

    def add(
        self,
        nodes: Sequence[Any],
        arguments: Mapping[str, str],
        call: str,
        after: Sequence[str],
        depth: int,
    ) -> dict[str, str]:
        """Add the nodes of one call, to run `after` these control inputs. Return their names."""
        if depth > MAX_DEPTH:
            raise ModelError(f"the model's functions are nested more than {MAX_DEPTH} deep")
        if len(self.nodes) + len(nodes) > MAX_NODES:
            raise ModelError(f"the model is too large: it runs more than {MAX_NODES} nodes")
        names = dict(arguments)
        own = {node.name: self._free(node.name, call) if call else node.name for node in nodes}

        def renamed(reference: str) -> str:
            name = graphs.producer(reference)
            return names.get(reference) or reference.replace(name, own[name], 1)

        for original in nodes:
            node = copied(original)
            node.name = own[node.name]
            node.input[:] = map(renamed, original.input)
            if all(reference in arguments for reference in original.input):
                node.input.extend(after)
            if callee := self._callee(node):
                results = self._add_call(node, callee, depth)
                names |= {f"{original.name}:{i}": result for i, result in enumerate(results)}
            else:
                self.nodes.append(node)
        names |= {f"^{name}": f"^{new}" for name, new in own.items()}
        return names

    def _add_call(self, node: Any, callee: str, depth: int) -> list[str]:
        function, (data, controls) = self._library[callee], graphs.split_inputs(node)
        signature = function.head.signature
        arguments: dict[str, str] = {}
        for arg, tensor in zip(signature.input_arg, data, strict=True):
            arguments |= {f"{arg.name}:0": tensor, f"^{arg.name}": f"^{graphs.producer(tensor)}"}
        names = self.add(function.nodes, arguments, node.name, controls, depth + 1)
        effects = [names[f"^{name}"] for name in sorted(function.head.control_ret.values())]
        self.nodes.append(joint(node.name, [*effects, *controls]))
        results = []
        for arg, result in zip(signature.output_arg, function.results, strict=True):
            source, _, index = result.partition(":")
            tensor = names.get(result) or f"{names[f'^{source}'][1:]}:{index}"
            name = self._free("result", f"{node.name}/call")
            self.nodes.append(joint(name, [tensor, f"^{node.name}"], arg.type))
            results.append(f"{name}:0")
        return results

    def _callee(self, node: Any) -> str | None:
        """A call that XLA compiles stays one, since converters treat it as one."""
        name = node.attr["f"].func.name if node.op in CALLS else node.op
        if name not in self._library:
            return None
        head = self._library[name].head
        is_compiled = graphs.must_compile(node) or graphs.must_compile(head)
        return None if is_compiled or head.signature.attr else str(name)

    def _free(self, name: str, call: str) -> str:
        layer = "/".join(part for part in call.split("/")[:-1] if "PartitionedCall" not in part)
        free = f"{layer}/{name}" if layer else name
        if free in self._taken or free.startswith("_"):
            free = f"{call}/{name}"
        if free in self._taken:
            free = f"{name}_{len(self._taken)}"
        self._taken.add(free)
        return free
