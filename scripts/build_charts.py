#!/usr/bin/env python3
"""Takes the HTML report's chart library, and its licence, from the plotly package."""

from __future__ import annotations

import gzip
from importlib.metadata import distribution
from pathlib import Path

OUTPUT = Path(__file__).resolve().parent.parent / "tracer" / "_built"


def build_charts(output: Path = OUTPUT) -> None:
    files = {path.name: path for path in distribution("plotly").files or ()}
    output.mkdir(exist_ok=True)
    # The notices of what plotly.js bundles are comments in the script itself.
    (output / "plotly.js.gz").write_bytes(gzip.compress(files["plotly.min.js"].read_binary(), mtime=0))
    (output / "plotly.LICENSE.txt").write_bytes(files["LICENSE.txt"].read_binary())


if __name__ == "__main__":
    build_charts()
