"""The tests marked `kernels`, again on the oldest kernel. scripts/kernels runs them on all three."""

import re
import subprocess

from tests.support import PATIENCE, ROOT, require, require_tool


def test_the_engines_on_linux_5_10(root):
    require_tool("qemu-system-x86_64")
    require((ROOT / "build" / "kernels" / "5.10").exists(), "the kernel: run scripts/fetch-platforms")
    command = [ROOT / "scripts" / "kernels", "5.10"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=20 * PATIENCE)
    output = done.stdout.decode(errors="replace")
    assert done.returncode == 0, output
    assert "Linux 5.10." in output and re.search(r"= \d+ passed, \d+ deselected", output), output
