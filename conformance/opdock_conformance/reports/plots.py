"""The page's plots of how close each layer of a converted file is."""

from collections.abc import Iterator
from typing import NamedTuple

from opdock_conformance.results import Quality, Report

PLOT_HEIGHT, PLOT_WIDTH = 200, 800
_PLOTTED_DB = (-10, 60)


class Plot(NamedTuple):
    """The layers of one file. Each curve is a list of x, y and the layer's name with its figure."""

    title: str
    curves: dict[str, list[tuple[float, float, str]]]
    grid: list[tuple[float, str]]
    faults: list[float]


def plots(report: Report) -> Iterator[Plot]:
    low, high = _PLOTTED_DB

    def height(decibels: float) -> float:
        return round(PLOT_HEIGHT * (high - min(max(decibels, low), high)) / (high - low), 1)

    for result in (each for each in report.results if each.layers):
        places = [
            round(PLOT_WIDTH * (i + 0.5) / len(result.layers), 1) for i in range(len(result.layers))
        ]
        placed = list(zip(places, result.layers, strict=True))
        curves = {
            label: [
                (x, height(value), _tip(layer, label, value))
                for x, layer in placed
                if (value := getattr(layer, field)) is not None
            ]
            for label, field in (
                ("whole tensor", "snr"),
                ("median channel", "median_channel"),
                ("worst channel", "worst_channel"),
                ("own loss", "own_loss"),
            )
        }
        grid = [(height(decibels), f"{decibels} dB") for decibels in range(0, high + 1, 20)]
        faults = [x for x, layer in placed if layer.name in result.nodes]
        yield Plot(f"Signal-to-noise ratio by layer, on {result.kernel}", curves, grid, faults)


def _tip(layer: Quality, label: str, value: float) -> str:
    clipped = f", {layer.clipped:.1%} clipped" if layer.clipped else ""
    return f"{layer.name}: {label} {value:g} dB{clipped}"
