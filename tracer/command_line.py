"""What leaktop shows of a command line: the program, and an interpreter's script.

Arguments carry passwords and claim ids, and reports are made to be mailed. So every command line passes
through here where it enters leaktop, from a process or from a recording. Whatever is not understood is left
out.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from tracer.text import decode

_NAME = re.compile(r"[\w.+/~-]*")  # A title, a URL or a setting goes on with some other character.
_SCRIPT = re.compile(r"[\w./~][\w.+/~ $-]*")
_SURELY_A_SCRIPT = re.compile(r"\.{0,2}/.*|.*\.(py[cz]?|[cm]?js|ts|pl|rb|php|lua|tcl|sh|java)")
_COMM_LENGTH = 15  # The kernel cuts a process's name to this.

_shows_arguments = False


class _Interpreter(NamedTuple):
    """Regular expressions for the options that may stand before its script.

    Any other option ends the search, since it may take a value, or stand for the script as `-c` does.
    """

    program: str
    alone: str  # options that are one word
    with_value: str = ""  # options whose value is the next word
    naming: str = ""  # options whose value stands for the script


_INTERPRETERS = (
    _Interpreter(
        r"(platform-)?(python|pypy)[\d.]*[dmt]?",
        r"-[bBdEiIOPqRsStuvx]+|-[WX].+",
        r"-[WX]|--check-hash-based-pycs",
        r"-[bBdEiIOPqRsStuvx]*m",
    ),
    _Interpreter(r"(a|ba|da|k|mk|z)?sh", r"[-+][abeEfhlmnpuvx]+|--(norc|noprofile|posix|login)", r"-[eux]*o"),
    _Interpreter(r"perl[\d.]*", r"-[sTtwWX]+|-[IM].+", r"-I"),
    _Interpreter(r"ruby[\d.]*", r"-[wd]|-[IrW].+|--(y?jit|(en|dis)able-[\w-]+)", r"-[Ir]"),
    _Interpreter(
        r"node(js)?",
        r"--(?!eval|print|run)[\w-]+=.*|--(no-[\w-]+|expose[-_]gc|inspect|enable-source-maps|trace-warnings)",
        r"-r|--(require|import)",
    ),
    _Interpreter(r"php[\d.]*", r"-[nq]|-d.+", r"-[cd]", r"-f"),
    _Interpreter(r"(lua|luajit|tclsh)[\d.]*", r"-[EW]"),
    _Interpreter(
        r"java",
        r"-(D|X|ea|da|verbose|agentlib:|agentpath:|javaagent:).*|-server|--(?!module=)[\w-]+=.*",
        r"-(cp|classpath|p)|--(class-path|module-path|add-(opens|exports|modules))",
        r"-jar|-m|--module",
    ),
)


def show_arguments() -> None:
    """The user has asked for whole command lines. That holds for all that this process stores and shows."""
    global _shows_arguments
    _shows_arguments = True


def shows_arguments() -> bool:
    return _shows_arguments


def of_process(command_line: bytes, name: str, executable: str | None) -> str:
    """From its /proc/PID/cmdline, its name, and the path of its executable if that is known.

    The first word is believed only if it is the executable's path, or resembles its name or the process's.
    Otherwise the executable's own path is shown.
    """
    words = [decode(word) for word in command_line.rstrip(b"\0").split(b"\0")]
    if _shows_arguments:
        return " ".join(words) or name
    executable = executable and executable.removesuffix(" (deleted)")
    file_name = os.path.basename(executable or "")
    program, arguments, are_apart = words[0], words[1:], True
    if not _is_a_path_of(program, executable):
        # It may have written a title over its arguments, and that can hold any of them.
        first, *rest = program.split(" ")
        program = _leading_name(first)
        if rest or program != first:
            arguments, are_apart = (rest if program == first else []), False
        if not _is_its_name(os.path.basename(program).lstrip("-"), name, file_name):
            program = executable or name_of_process(name)
    interpreter = _interpreter(program) if not file_name or _interpreter(file_name) else None
    return " ".join([program, *_script(interpreter, arguments, are_apart)])


def of_words(words: Sequence[str]) -> str:
    """Of a command that the user gave."""
    return shlex.join(words if _shows_arguments else [words[0], *script_of(words)])


def script_of(words: Sequence[str]) -> list[str]:
    """The words that name an interpreter's script, such as `-m` and a module. Empty for any other program."""
    return _script(_interpreter(words[0]), words[1:], are_apart=True)


def without_arguments(command: str) -> str:
    """Of a whole command line that was stored as one text, so that a space may be part of an argument."""
    first, *arguments = command.split(" ")
    program = _leading_name(first)
    script = _script(_interpreter(first), arguments, are_apart=False)
    return " ".join([program or "?", *script])


def name_of_process(name: str, executable: str | None = None) -> str:
    """Whatever sets a process's title sets its name to the start of that, which may reach an argument."""
    if _shows_arguments or os.path.basename(executable or "").startswith(name):
        return name
    return _leading_name(name) or "?"


def _leading_name(text: str) -> str:
    match = _NAME.match(text)
    return match[0] if match else ""


def _is_a_path_of(word: str, executable: str | None) -> bool:
    directory, file_name = os.path.split(word)
    is_same_name = file_name == os.path.basename(executable or "")
    return bool(word) and (word == executable or (is_same_name and directory == _leading_name(directory)))


def _is_its_name(word: str, name: str, file_name: str) -> bool:
    """Whoever starts a process can put anything in its first word. Links give a program other true names."""
    is_like_the_file = file_name.startswith(word) or bool(_interpreter(word) and _interpreter(file_name))
    return bool(word) and (is_like_the_file or word[:_COMM_LENGTH] == _leading_name(name))


def _interpreter(program: str) -> _Interpreter | None:
    name = os.path.basename(program)
    return next((each for each in _INTERPRETERS if re.fullmatch(each.program, name)), None)


def _script(interpreter: _Interpreter | None, arguments: Sequence[str], are_apart: bool) -> list[str]:
    """Skip the options that are known. Unless the arguments `are_apart`, a word may be the rest of one."""
    words = iter(arguments)
    for word in words:
        if not interpreter or not word:
            break
        if re.fullmatch(interpreter.naming, word):
            script = next(words, "")
            return [word, script] if _SCRIPT.fullmatch(script) else []
        if re.fullmatch(interpreter.with_value, word):
            next(words, None)
        elif not re.fullmatch(interpreter.alone, word, re.DOTALL):
            is_script = _SCRIPT.fullmatch(word) and (are_apart or _SURELY_A_SCRIPT.fullmatch(word))
            return [word] if is_script else []
    return []
