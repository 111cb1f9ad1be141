"""Finds elfutils. pip brings it in drgn's wheel; the rpm and the deb carry its libdw beside their Python.

drgn's own interface gives inlined functions without their class or namespace, so its libraries are called
directly. A symbol lookup in its extension module also searches the libraries that it is linked with.
"""

from __future__ import annotations

import ctypes
import importlib.util
from typing import Any

_drgn = importlib.util.find_spec("_drgn")
library = ctypes.CDLL(_drgn.origin if _drgn else "libdw.so.1")


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))
