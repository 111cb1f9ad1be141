"""Builds and drives the small target programs, and runs leaktop as a user would."""

import hashlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
LEAKTOP = [sys.executable, "-m", "tracer"]
PATIENCE = float(os.environ.get("LEAKTOP_TEST_PATIENCE", 120))  # only a hang should ever reach this


def require(condition, what):
    """Skip without `what`. CI turns every skip into a failure."""
    if not condition:
        pytest.skip(f"needs {what}")


def require_tool(name):
    require(shutil.which(name), name)


def compile_program(source, *flags, compiler=None):
    """Compile a file of tests/programs, or one given by absolute path, as HTCondor ships, and keep it."""
    source = PROGRAMS / source
    compiler = compiler or ("g++" if source.suffix == ".cpp" else "gcc")
    inputs = [source, *sorted(source.parent.glob("*.h"))]
    recipe = repr([compiler, flags, [path.read_bytes() for path in inputs]])
    name = f"lib{source.stem}.so" if "-shared" in flags else source.stem
    output = ROOT / "build" / "programs" / hashlib.sha256(recipe.encode()).hexdigest()[:16] / name
    if not output.exists():
        require_tool(compiler)
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_name(f"partial{os.getpid()}")
        common = ["-O2", "-g", "-fomit-frame-pointer", "-pthread", "-Wall", "-Werror", "-D_GNU_SOURCE"]
        subprocess.run([compiler, *common, source, *map(str, flags), "-o", partial], check=True)
        partial.replace(output)
    return output.resolve()  # as a process that runs it sees its path


def wait_until(condition, what):
    """Poll for a state that has no handshake, and return it."""
    deadline = time.monotonic() + PATIENCE
    while not (state := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return state


def wait_for_upkeep(tracer, rounds):
    """Until leaktop's loop has gone round so many times. It sleeps once in each."""

    def sleeps():
        status = Path(f"/proc/{tracer.pid}/status").read_text()
        return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])

    last = sleeps() + rounds
    wait_until(lambda: sleeps() >= last, "leaktop's upkeep")


def read_line(stream):
    """One line of an unbuffered pipe; empty at its end."""
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([stream], [], [], PATIENCE)[0], f"no answer after {line!r}"
        if not (byte := stream.read(1)):
            break
        line += byte
    return line.decode(errors="replace")


class Child(subprocess.Popen):
    """A process that talks in lines. Test programs say `ready`, then answer each line with one."""

    def __init__(self, command, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, **options}
        super().__init__([str(word) for word in command], **options)

    def line(self):
        return read_line(self.stdout).rstrip("\n")

    def send(self, request):
        self.stdin.write(f"{request}\n".encode())

    def ask(self, request):
        self.send(request)
        return self.line()

    def end(self):
        self.kill()
        self.wait()
        for stream in (self.stdin, self.stdout, self.stderr):
            if stream:
                stream.close()


class Tracer(Child):
    """A leaktop command that runs until it is told to stop."""

    def __init__(self, *arguments, **options):
        super().__init__([*LEAKTOP, *arguments], cwd=ROOT, stderr=subprocess.PIPE, **options)
        self.messages = ""

    def wait_for(self, start):
        """Read standard error up to a line that begins with `start`."""
        while not (line := read_line(self.stderr)).startswith(start):
            assert line, f"leaktop ended without saying {start!r}:\n{self.messages}"
            self.messages += line
        self.messages += line
        return line

    def result(self, status=0):
        output, messages = self.communicate(timeout=PATIENCE)
        self.messages += messages.decode(errors="replace")
        assert self.returncode == status and "Traceback" not in self.messages, self.messages
        return json.loads(output)

    def finish(self, status=0):
        self.send_signal(signal.SIGINT)
        return self.result(status)


def leaktop(*arguments, **options):
    """Run a command to its end. No command may ever show a traceback."""
    command = [*LEAKTOP, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def functions(site):
    return [frame["function"] or "?" for frame in site["frames"]]


def sites_through(document, function):
    return [site for site in document["sites"] if any(function in name for name in functions(site))]


def total(document, function, field="live_bytes"):
    return sum(site[field] for site in sites_through(document, function))
