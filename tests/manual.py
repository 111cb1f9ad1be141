"""Reads the commands that the manual shows."""

import re
import shlex


def commands_in(page):
    """The words after `leaktop` in each indented line, up to a redirection or a comment."""
    lines = re.findall(r"(?m)^    (?:\$ )?(?:sudo )?leaktop (.*)", page.read_text())
    return [shlex.split(re.split(r" [>&|] ?", line)[0], comments=True) for line in lines]
