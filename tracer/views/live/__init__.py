"""The interactive views, on Textual."""

import importlib
import sys

# asyncio does without ssl if it has to, and OpenSSL is 4 MB of resident memory that no view uses.
if "ssl" not in sys.modules:
    sys.modules["ssl"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("asyncio")
    finally:
        del sys.modules["ssl"]
