"""What the tests of the wheel, the rpm and the deb share."""

from tests.support import ROOT, require, sites_through

SHORT_DEMO = ["demo", "--duration", "5", "--format", "json"]
IMPORT_EVERYTHING = """
import importlib, pkgutil, tracer
for module in pkgutil.walk_packages(tracer.__path__, "tracer."):
    if module.name != "tracer.__main__":
        importlib.import_module(module.name)
"""


def package(extension):
    found = list((ROOT / "dist").glob(f"leaktop*.{extension}"))
    require(found, "the packages: run scripts/package")
    return found[0]


def assert_has_the_demos_leaks(document):
    """With their lines, which takes libdw."""
    for function in ("LogReader::reopen()", "QueueClient::query(int)", "JobHistory::append"):
        lines = [
            site["frames"][0]["line"] for site in sites_through(document, function) if site["live_blocks"]
        ]
        held = [(site["live_blocks"], site["frames"][:2]) for site in document["sites"]]
        assert any(lines), f"{function}: {document['blind_spots']} {held}"
