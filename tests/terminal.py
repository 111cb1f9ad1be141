"""A real terminal with a shell in it, on a tmux server of its own."""

import shlex
import subprocess

from tests.support import ROOT, wait_until


class Terminal:
    def __init__(self, directory, columns=80, lines=24):
        self._socket = directory / "tmux"
        environment = ["LC_ALL=C.UTF-8", "PS1=ready:", "HISTFILE=", f"PYTHONPATH={ROOT}"]
        shell = shlex.join(["env", *environment, "bash", "--norc", "--noediting"])
        self.tmux("-f", "/dev/null", "new-session", "-d", "-x", columns, "-y", lines, "-c", ROOT, shell)
        self.wait_for("ready:")

    def tmux(self, *arguments, check=True):
        command = ["tmux", "-u", "-S", self._socket, *map(str, arguments)]
        return subprocess.run(command, check=check, capture_output=True, encoding="utf-8").stdout

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def run(self, *command):
        self.press(shlex.join(map(str, command)), "Enter")

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options)

    def wait_for(self, text):
        return wait_until(lambda: text in (screen := self.screen()) and screen, repr(text))

    def close(self):
        self.tmux("kill-server", check=False)
