"""Takes the HTML report's chart library, and its licence, from the plotly package."""

from __future__ import annotations

import gzip
from importlib.metadata import distribution
from pathlib import Path


def provide(output: Path) -> None:
    files = {path.name: path for path in distribution("plotly").files or ()}
    # The notices of what plotly.js bundles are comments in the script itself.
    (output / "plotly.js.gz").write_bytes(gzip.compress(files["plotly.min.js"].read_binary(), mtime=0))
    (output / "plotly.LICENSE.txt").write_bytes(files["LICENSE.txt"].read_binary())
