"""The command of `run` behaves as it would without leaktop, and leaktop never destroys its work."""

import os
import pwd
import signal
import subprocess
from pathlib import Path

import pytest

from tests import safety
from tests.support import LEAKTOP, PATIENCE, ROOT, Tracer, leaktop, wait_until

pytestmark = pytest.mark.usefixtures("root")
both_ways = pytest.mark.parametrize("how", [(), ("--fail-on-leak",)], ids=["traced", "checked"])


@pytest.fixture
def saver(build, children):
    """Gives leaktop, with the pid of its command, once that runs."""

    def start_saver(*options, flags=(), arguments=()):
        children.append(tracer := Tracer("run", *options, "--", build("slow_saver.c", *flags), *arguments))
        tracer.command = int(tracer.line())
        return tracer

    return start_saver


def test_it_finishes_when_leaktop_gives_up(saver):
    tracer = saver("--no-scan", flags=["-static"])  # too busy for uprobes
    tracer.wait_for(f"the command (pid {tracer.command}) runs on untraced")
    assert tracer.ask("") == "finished"
    assert tracer.wait(PATIENCE) == 1 and "budget" in tracer.messages


def test_it_finishes_when_leaktop_cannot_attach(saver):
    tracer = saver("--engine", "gate", flags=["-static"])
    assert tracer.ask("") == "finished"
    assert tracer.wait(PATIENCE) == 1 and "linked" in tracer.wait_for("leaktop:")


@pytest.mark.parametrize("loss", ["pipe", "terminal"])
def test_it_finishes_when_leaktop_loses_its_output(saver, loss):
    tracer = saver("--interval", 0.1)
    if loss == "pipe":
        tracer.stderr.close()
    else:
        tracer.send_signal(signal.SIGHUP)
    wait_until(lambda: not safety.guards_of(tracer.pid), "leaktop to leave")
    assert tracer.ask("") == "finished"
    assert tracer.wait(PATIENCE) == (loss == "pipe")


@pytest.mark.parametrize(
    ("how", "status"), [((), 0), (("--duration", 0.1), 0), (("--fail-on-leak",), 1)], ids=str
)
def test_when_the_user_ends_the_run_it_may_take_its_time(saver, how, status):
    tracer = saver(*how)
    if "--duration" not in how:
        tracer.send_signal(signal.SIGINT)
    assert "waiting for it to end" in tracer.wait_for("sent SIGTERM")
    assert (tracer.line(), tracer.ask("")) == ("saving", "saved")
    assert tracer.wait(PATIENCE) == status


def test_a_second_interrupt_kills_it(saver):
    tracer = saver()
    tracer.send_signal(signal.SIGINT)
    tracer.wait_for("sent SIGTERM")
    wait_until(
        lambda: tracer.send_signal(signal.SIGINT) or not Path(f"/proc/{tracer.command}").exists(), "the kill"
    )  # an echo does not count
    assert tracer.wait(PATIENCE) == 128 + signal.SIGKILL and "SIGKILL" in tracer.wait_for(
        "the command was killed"
    )


@pytest.mark.parametrize("guards_first", [True, False])
def test_it_goes_on_when_leaktop_and_its_guards_are_killed_together(saver, guards_first):
    tracer = saver(
        arguments=["drop root"]
    )  # which cancels any signal that it has asked for at its parent's death
    guards = wait_until(lambda: safety.guards_of(tracer.pid), "its guards")
    victims = [*guards, tracer.pid] if guards_first else [tracer.pid, *guards]
    for pid in victims:
        os.kill(pid, signal.SIGSTOP)
    assert tracer.ask("") == "finished"
    wait_until(lambda: safety.status(tracer.command)["State"][0] == "T", "the hold at its exit")
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    assert tracer.line() == ""  # the end of its output


@both_ways
@pytest.mark.parametrize(
    ("script", "status", "words"), [("exit 77", 77, "status 77"), ("kill -SEGV $$", 139, "killed by SIGSEGV")]
)
def test_its_status_is_leaktops(how, script, status, words):
    done = leaktop("run", *how, "--", "sh", "-c", script)
    assert done.returncode == status and words in done.stderr


@both_ways
def test_it_keeps_its_streams_descriptors_and_signals(how):
    reading, writing = os.pipe()
    # The shell reads its status itself, since it blocks every signal while it starts a command.
    signals = "while read -r line; do case $line in Sig[BI]*) echo $line;; esac; done </proc/$$/status"
    script = f"cat; echo own >&2; ls /proc/$$/fd; {signals}"
    options = {"input": "data\n", "pass_fds": [writing]}
    alone = subprocess.run(["sh", "-c", script], capture_output=True, text=True, **options)
    done = leaktop("run", *how, "--", "sh", "-c", script, **options)
    os.close(reading), os.close(writing)
    assert (done.returncode, done.stdout) == (0, alone.stdout), done.stderr
    assert "own\n" in done.stderr and "leaktop 0." in done.stderr


def test_a_format_takes_standard_output():
    done = leaktop("run", "--format", "text", "--", "echo", "its own")
    assert "leaktop 0." in done.stdout and "its own" not in done.stdout and "its own\n" in done.stderr


@both_ways
def test_it_runs_as_the_given_user(how):
    nobody = pwd.getpwnam("nobody")
    done = leaktop("run", *how, "--user", "nobody", "--", "sh", "-c", "id -u; id -G; echo $HOME $USER")
    assert done.stdout.split() == [str(nobody.pw_uid), str(nobody.pw_gid), nobody.pw_dir, "nobody"]
    assert done.returncode == 0, done.stderr


def test_an_unknown_user_is_refused_before_anything_runs(tmp_path):
    done = leaktop("run", "--user", "no such user", "--", "touch", tmp_path / "ran")
    assert done.returncode == 1 and "no such user" in done.stderr and not (tmp_path / "ran").exists()


def test_a_script_needs_no_first_line(tmp_path):
    Path(script := tmp_path / "script").write_text('echo "$1"\n')
    script.chmod(0o755)
    assert subprocess.check_output([*LEAKTOP, "run", "--", script, "a b"], cwd=ROOT) == b"a b\n"
