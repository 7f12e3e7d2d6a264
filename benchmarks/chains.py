"""How many planted wrong rewrites `opdock conform --chains` catches, and after how many chains.

The test runtime is a Session with its optimizer off. With nothing planted, it is the control.
The result is written into docs/performance.md.
"""

import functools
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import click
import tensorflow as tf
from harness import PAGE, replace_figures
from wrong_rewrites import REWRITES, Rewrite

import opdock
from opdock.extend import Converter, Program, Run
from opdock.extend.models import as_array
from opdock_conformance.chains.exam import ChainExam
from opdock_conformance.examiner import Examiner
from opdock_conformance.messages import Assignment, Setup
from opdock_conformance.model.trial import trial
from opdock_conformance.options import Options
from opdock_conformance.results import Task

CONTROL = "control"


def imported(graph_def: Any) -> tf.Graph:
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    return graph


def replacements(nodes: Sequence[tf.Operation], rewrite: Rewrite) -> dict[str, str]:
    """By the name of a node, the tensor that takes the place of its result."""
    with nodes[0].graph.as_default():
        found = {node.name: rewrite(node.outputs[0]) for node in nodes if node.inputs}
    return {name: tensor.name for name, tensor in found.items() if tensor is not None}


def convert(program: Program, rewrite: Rewrite) -> Run:
    graph = imported(program.graph_def())
    with graph.as_default():  # The caller is a reader too.
        outputs = [tf.identity(graph.get_tensor_by_name(p.tensor)).name for p in program.outputs]
    nodes = graph.get_operations()
    names = replacements(nodes, rewrite)
    graph_def = graph.as_graph_def()
    for node in graph_def.node[: len(nodes)]:
        node.input[:] = [names.get(tensor, tensor) for tensor in node.input]
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=imported(graph_def) if names else graph, config=config)
    inputs = [port.tensor for port in program.inputs]
    return lambda arrays: [
        as_array(value) for value in session.run(outputs, dict(zip(inputs, arrays, strict=True)))
    ]


class Runtimes:
    """A plugin with one runtime for each rewrite."""

    @opdock.hookimpl
    def opdock_kernels(self) -> list[opdock.Kernel]:
        return [
            opdock.Kernel(
                "Identity",
                tf.raw_ops.Identity,
                name=name.replace(" ", "_"),
                only_when_named=True,
                converter=Converter(functools.partial(convert, rewrite=rewrite)),
            )
            for name, rewrite in {CONTROL: lambda tensor: None, **REWRITES}.items()
        ]


def is_caught(examiner: Examiner, task: Task, name: str) -> bool:
    """Whether the judge reports a wrong result for this chain, as it would in a whole run."""
    evidence = examiner.judge(Assignment(task.changed(kernel=name.replace(" ", "_"))))
    results = [part.result for part in evidence.parts]
    return any(result.status == "failed" and result.severity != "error" for result in results)


def one_run(registry: opdock.Registry, seed: int, chains: int) -> tuple[dict[str, int], int]:
    """Return how many chains each rewrite took, and how many failed with nothing planted."""
    examiner = Examiner(registry, Setup(Options(chains=chains, seed=seed, kernel=(CONTROL,))))
    took, false_alarms = {}, 0
    for count, task in enumerate(examiner.plan().tasks, start=1):
        exam = examiner.exam_of(task)
        assert isinstance(exam, ChainExam)
        false_alarms += bool(trial(exam.model, exam.target))
        # A chain that a rewrite leaves alone is the control's, so it need not be judged again.
        graph = imported(exam.model.graph.graph_def())
        with graph.as_default():
            for port in exam.model.graph.outputs:
                tf.identity(graph.get_tensor_by_name(port.tensor))
        nodes = graph.get_operations()
        for name in (name for name in REWRITES if name not in took):
            planted = functools.partial(convert, rewrite=REWRITES[name])
            differs = replacements(nodes, REWRITES[name]) and trial(
                exam.model, exam.target, planted
            )
            if differs and is_caught(examiner, task, name):
                took[name] = count
    return took, false_alarms


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--chains", default=1000, help="In each run.")
@click.option("--seeds", default=5, help="The number of runs.")
def main(chains: int, seeds: int) -> None:
    registry = opdock.Registry(["standard", Runtimes()])
    runs = [one_run(registry, seed, chains) for seed in range(seeds)]
    for name in REWRITES:
        click.echo(f"{name:48}" + "".join(f"{took.get(name, 'missed'):>8}" for took, _ in runs))
    counts = [count for took, _ in runs for count in took.values()]
    summary = (
        f"With `--chains {chains} --seeds {seeds}`, chains caught **{len(counts)} of "
        f"{len(REWRITES) * seeds}** planted rewrites, after a median of "
        f"{statistics.median(counts):.0f} chains. With nothing planted, "
        f"{sum(alarms for _, alarms in runs)} of {chains * seeds} chains failed."
    )
    click.echo(summary)
    replace_figures(PAGE, "rewrites", textwrap.fill(summary, 100))


if __name__ == "__main__":
    main()
