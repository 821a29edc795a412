"""Draws the chart of a saved `fovea bench` report, without measuring again."""

import json
from pathlib import Path

import typer

from fovea._measure.charts.bars import draw


def redraw(report: Path, chart: Path) -> None:
    """Draw the JSON file REPORT as the picture CHART (.png, .svg or .pdf)."""
    draw(json.loads(report.read_text()), chart)


if __name__ == "__main__":
    typer.run(redraw)
