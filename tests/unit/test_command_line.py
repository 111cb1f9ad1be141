import os
import shlex

import pytest

from tracer import command_line


def shown(words, name=None, executable=None):
    name = name or os.path.basename(words[0])[:15]
    executable = executable or os.path.join("/usr/bin", words[0])
    return command_line.of_process(b"\0".join(map(os.fsencode, words)) + b"\0", name, executable)


COMMANDS = [
    ("condor_schedd -f SECRET", "condor_schedd"),
    ("/opt/app --db x://u:SECRET@db", "/opt/app"),
    ("app SECRET.py", "app"),
    ("env TOKEN=SECRET python3 app.py", "env"),
    ("python3 app.py SECRET", "python3 app.py"),
    ("python3.12 -uB -W ignore -X SECRET /srv/app SECRET", "python3.12 /srv/app"),
    ("python3 -m http.server SECRET", "python3 -m http.server"),
    ("python3 -um app SECRET", "python3 -um app"),
    ("python3 -mapp SECRET.py", "python3"),
    ("python3 -c SECRET SECRET.py", "python3"),
    ("python3 -uc SECRET.py", "python3"),
    ("python3 - SECRET.py", "python3"),
    ("python3 --unknown SECRET.py app.py", "python3"),
    ("python-app SECRET.py", "python-app"),
    ("sh -c /SECRET", "sh"),
    ("bash -ec /SECRET", "bash"),
    ("bash -s /SECRET", "bash"),
    ("bash -eo pipefail ./start SECRET", "bash ./start"),
    ("perl -w -I /SECRET tool.pl SECRET", "perl tool.pl"),
    ("perl -we SECRET.pl", "perl"),
    ("ruby -e SECRET.rb", "ruby"),
    ("php -r SECRET.php", "php"),
    ("node --max-old-space-size=99 app.js SECRET", "node app.js"),
    ("node --eval=1 SECRET.js", "node"),
    ("node https://u:SECRET@host/app.js", "node"),
    ("java -Xmx1g -Dpassword=SECRET -jar app.jar SECRET", "java -jar app.jar"),
    ("java '-Dphrase=a SECRET' -jar app.jar", None),
    ("java @options SECRET.java", "java"),
    ("java --module=app/Main SECRET.java", "java"),
]


@pytest.mark.parametrize(("command", "expected"), COMMANDS)
def test_only_the_program_and_its_script_are_shown(command, expected):
    words = shlex.split(command)
    stored = command_line.without_arguments(" ".join(words))
    assert "SECRET" not in stored + shown(words)
    if expected:
        assert shown(words) == stored == command_line.of_words(words) == expected


def test_words_that_are_known_to_be_apart_may_be_any_script():
    assert shown(["java", "-cp", "SECRET", "org.app.Main", "SECRET"]) == "java org.app.Main"
    assert shown(["python3", "my app.py", "SECRET"]) == "python3 my app.py"
    assert shown(["/opt/my apps/the server", "SECRET"]) == "/opt/my apps/the server"
    assert shown(["/bin/sh", "/etc/start", "SECRET"], "start", "/usr/bin/dash") == "/bin/sh /etc/start"


@pytest.mark.parametrize(
    ("words", "name", "executable", "expected"),
    [
        (["postgres: SECRET db idle"], "postgres", "/usr/bin/postgres", "postgres"),
        (["nginx: master -g SECRET/nginx"], "nginx", "/usr/sbin/nginx", "nginx"),
        (["/opt/app --token=SECRET", "", ""], "app", "/opt/app (deleted)", "/opt/app"),
        (["worker:SECRET", "HOME=SECRET"], "worker:SECRET", "/usr/bin/python3.11", "worker"),
        (["worker", "SECRET.py"], "worker", "/usr/bin/python3.11", "worker"),
        (["python3 app.py SECRET"], "python3 app.py ", "/usr/bin/python3.11", "python3 app.py"),
        (["x://u:SECRET@db/app"], "app", "/opt/app", "/opt/app"),
        (["SECRET"], "app", "/opt/app", "/opt/app"),
        (["SECRET"], "app", None, "app"),
        (["python3", "SECRET.py"], "app", "/opt/app", "/opt/app"),
        ([""], "kworker/0", None, "kworker/0"),
    ],
)
def test_a_title_gives_nothing_away(words, name, executable, expected):
    assert command_line.of_process("\0".join(words).encode(), name, executable) == expected
    assert "SECRET" not in command_line.name_of_process(name, executable)


def test_the_user_can_ask_for_all_of_it(monkeypatch):
    monkeypatch.setattr(command_line, "_shows_arguments", False)  # so that it is put back
    command_line.show_arguments()
    assert (
        shown(["app", "--db", "SECRET"])
        == command_line.of_words(["app", "--db", "SECRET"])
        == "app --db SECRET"
    )
