import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import LEAKTOP, PROGRAMS, require_tool, wait_until
from tests.terminal import Terminal


@pytest.fixture
def terminal(tmp_path):
    require_tool("tmux")
    yield (terminal := Terminal(tmp_path))
    terminal.close()


def modes(terminal):
    device, *flags = terminal.tmux(
        "display", "-p", "#{pane_tty} #{alternate_on} #{cursor_flag} #{wrap_flag}"
    ).split()
    return flags, subprocess.run(["stty", "-g", "-F", device], capture_output=True, check=True).stdout


@pytest.fixture
def show(terminal, tmp_path):
    def show_sample(*environment):
        terminal.run("env", *environment, sys.executable, PROGRAMS / "view_sample.py", tmp_path / "state")
        terminal.wait_for("? help")
        return int((tmp_path / "state").read_text())

    return show_sample


def wait_for_the_end(tmp_path):
    wait_until(lambda: (tmp_path / "state").read_text() == "done", "the view to return")


@pytest.mark.parametrize("ending", ["q", "C-c", signal.SIGTERM, signal.SIGQUIT])
def test_the_terminal_is_restored(terminal, show, tmp_path, ending):
    before = modes(terminal)
    pid = show()
    assert modes(terminal) != before
    terminal.press(ending) if isinstance(ending, str) else os.kill(pid, ending)
    wait_for_the_end(tmp_path)
    wait_until(lambda: modes(terminal) == before, "the terminal's modes")
    assert "Traceback" not in terminal.screen()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_tree_in_order(terminal, start, tmp_path, ending):
    before, root = modes(terminal), start("cat", ready=False)
    terminal.run("sh", "-c", f'echo $$ >{tmp_path}/pid; exec "$@"', "-", *LEAKTOP, "mem", "--tree", root.pid)
    terminal.wait_for("Enter attach")
    os.kill(int((tmp_path / "pid").read_text()), ending)
    screen = terminal.wait_for("\nready:")
    assert "reading the processes" in screen and "1 process: " in screen
    assert modes(terminal) == before


def test_suspending_restores_the_terminal_and_fg_the_view(terminal, show, tmp_path):
    before = modes(terminal)
    pid = show()
    os.kill(pid, signal.SIGCONT)
    terminal.press("C-z")
    terminal.wait_for("Stopped")
    assert modes(terminal) == before
    terminal.run("fg")
    terminal.wait_for("Digest::load")
    terminal.press("q")
    wait_for_the_end(tmp_path)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"), "every thread to end")
    assert modes(terminal) == before


def test_the_view_returns_when_its_terminal_is_gone(terminal, show, tmp_path):
    show()
    terminal.close()
    wait_for_the_end(tmp_path)


def test_keys_in_a_burst_or_in_another_encoding_and_a_resize_do_not_upset_it(terminal, show):
    show("COLUMNS=80")
    terminal.press("-l", "/x\x15quez\x7fued\rp")
    terminal.wait_for("PAUSED · filter: queued")
    terminal.press("-H", "ff")
    terminal.tmux("resize-window", "-x", 130, "-y", 40)
    terminal.wait_for(" │ ")
    terminal.press("?")
    terminal.wait_for("Verdicts")


def test_no_color_and_an_ascii_locale(terminal, show):
    colour = re.compile(r"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9[0-7]|10[0-7])[;m]")
    show()
    assert colour.search(terminal.screen("-e")) and not terminal.screen().isascii()
    # Only red and magenta on the terminal's own background, so it may be light or dark.
    assert {match[2] for match in colour.finditer(terminal.screen("-e"))} <= {"31", "35"}
    terminal.press("q")
    wait_until(lambda: terminal.screen().count("ready:") == 2, "the prompt")
    show("NO_COLOR=1", "LC_ALL=C")
    screen = terminal.screen("-e")
    assert screen.isascii() and not colour.search(screen)
    assert "2.0 MB~5%" in terminal.screen() and re.search(r"7m(\x1b\[\d+m)*lost", screen)


def test_the_real_schedd_from_the_list_to_the_summary_and_its_recording(lab, start, terminal, tmp_path):
    pid, before, recording = lab.start(), modes(terminal), tmp_path / "run.leaktop"
    terminal.run(*LEAKTOP)
    terminal.wait_for("Choose a process")
    terminal.press("-l", f"/{pid} condor_schedd\r")
    assert re.search(rf"COMMAND *\n +{pid} ", terminal.wait_for("filter: "))
    terminal.press("Enter")
    terminal.wait_for("1 Findings")
    start(lab.scripts / "load", "factory", 100000, ready=False, stderr=subprocess.DEVNULL)
    wait_until(lambda: re.search(r"\n(growing|lost) .*JobFactory", terminal.screen()), "the leak")
    assert re.search(r"change \+\S+ .B = sites \+\S+ .B \(\d+%\)", terminal.screen())
    terminal.press("s")
    wait_until(lambda: re.search(r"\nlost .*JobFactory", terminal.screen()), "the scan")
    terminal.press("3")
    wait_until(lambda: re.search(r"\nlost .*/h .*libcondor_utils", terminal.screen()), "the module")
    terminal.press("w", "C-u", recording, "Enter")
    terminal.wait_for("Saved ")
    terminal.press("q")
    terminal.wait_for("\nready:")
    summary = terminal.screen("-S", "-200")
    assert re.search(r"LOST .*JobFactory", summary)
    assert re.search(r"Growth by module:\n(.*\n)*? +\+.*/h  libcondor_utils", summary)
    wait_until(lambda: modes(terminal) == before, "the terminal's modes")

    terminal.run(*LEAKTOP, "report", "--interactive", recording)
    assert re.search(r"\nlost .*JobFactory", terminal.wait_for("1 Findings"))
    terminal.press("q")
    wait_until(lambda: modes(terminal) == before, "the terminal's modes")
