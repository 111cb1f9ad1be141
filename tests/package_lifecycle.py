"""Installs, upgrades and removes each package on a clean Debian. scripts/test-packages runs it."""

import json
import shutil
import subprocess

import pytest

from tests.booted import booted
from tests.packages import SHORT_DEMO, assert_has_the_demos_leaks, package
from tests.support import ROOT, Child, wait_until

# Debian's rpm knows nothing of what dpkg has installed, hence --nodeps.
COMMANDS = {
    "deb": ("dpkg --force-confold --install", "dpkg --remove leaktop"),
    "rpm": ("rpm --force-debian --nodeps --upgrade", "rpm --force-debian --erase leaktop"),
}
UNITS = "leaktop-watch.service leaktop@recorded.service"


@pytest.fixture(scope="module", params=COMMANDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def packages(kind, tmp_path_factory):
    """The package as `old`, and as `new` a later release of it, whose example configuration differs."""
    work = tmp_path_factory.mktemp("packages")
    subprocess.run(["cp", "-a", ROOT / "build/package/tree", work], check=True)
    with open(work / "tree/etc/leaktop/watch.conf", "a") as example:
        example.write("# A later release says more.\n")
    pack = [
        "env",
        "LEAKTOP_GZIP_LEVEL=1",
        ROOT / "scripts/packages/pack",
        kind,
        work / "tree",
        "999",
        "1",
        work,
    ]
    subprocess.run(pack, check=True)
    next(work.glob(f"*.{kind}")).rename(work / f"new.{kind}")
    shutil.copy(package(kind), work / f"old.{kind}")
    shutil.copy(next(work.rglob("leaktop-demo")), work)
    shutil.copy(next(work.rglob("libdemo_utils.so")), work)
    yield work
    shutil.rmtree(work)


@pytest.fixture
def host(root, kind, packages, tmp_path):
    with booted(tmp_path / "root", packages) as host:
        assert not host.run("find /bin/ /usr/bin /usr/local -name 'python*'")
        host.upgrade, host.removal = f"{COMMANDS[kind][0]} /mnt/new.{kind}", COMMANDS[kind][1]
        host.run(f"{COMMANDS[kind][0]} /mnt/old.{kind}")
        yield host
    shutil.rmtree(tmp_path / "root")


def start_daemon(host, name):
    """The demo's daemon under another name. It runs until the shutdown."""
    host.run(f"cp /mnt/leaktop-demo /opt/{name}; cp -n /mnt/libdemo_utils.so /opt")
    host.run(f"systemd-run --unit start-{name} sh -c 'sleep infinity | /opt/{name}'")
    return wait_until(lambda: host.attempt(f"pidof {name}").stdout.strip(), "the daemon")


def is_traced(host, pid):
    """A detach unmaps the gate's tables, once it has restored every slot."""
    return "leaktop-tables" in host.run(f"cat /proc/{pid}/maps")


def record_by_hand(host, children, pid):
    children.append(
        recorder := Child(host.command(f"echo $$; exec leaktop record {pid} -o /root/{pid} 2>&1"))
    )
    recorder.pid_inside = int(recorder.line())
    assert recorder.line().startswith("attached")
    return recorder


def how_it_ended(host, recording):
    return json.loads(host.run(f"leaktop report --format json {recording} 2>/dev/null"))["ended"]


def test_it_starts_nothing_finds_the_demos_leaks_and_leaves_nothing(host):
    assert host.run("ls /sys/class/net") == "lo"
    assert not host.run("systemctl list-units --all --no-legend 'leaktop*'")
    assert not host.succeeds("systemctl is-enabled leaktop-watch")
    assert_has_the_demos_leaks(json.loads(host.run(f"leaktop {' '.join(SHORT_DEMO)} 2>/dev/null")))
    host.run(host.upgrade)
    assert not host.run("systemctl list-units --all --no-legend 'leaktop*'")
    host.run(host.removal)
    assert not host.run("find /usr -iname '*leaktop*'")


def test_an_upgrade_and_a_removal_end_every_trace_in_order_and_keep_what_is_the_users(host, children):
    recorded, by_hand, abandoned = (start_daemon(host, name) for name in ("recorded", "by-hand", "abandoned"))
    host.run(f"echo LEAKTOP_OPTIONS=by-hand >>/etc/leaktop/watch.conf; systemctl enable --now {UNITS}")
    configuration = host.run("cat /etc/leaktop/watch.conf")
    wait_until(lambda: is_traced(host, recorded), "the unit's attach")
    recorder = record_by_hand(host, children, by_hand)
    first = host.run("ls /var/lib/leaktop/recorded-*.leaktop")
    services = set(host.run(f"systemctl show --value -p MainPID {UNITS}").split())

    assert "Ending leaktop" in host.run(host.upgrade)
    assert recorder.wait() == 0 and not is_traced(host, by_hand)
    assert how_it_ended(host, first) == how_it_ended(host, f"/root/{by_hand}") == "interrupted"
    assert host.run("cat /etc/leaktop/watch.conf") == configuration
    wait_until(lambda: is_traced(host, recorded), "the unit's second attach")
    assert host.run(f"systemctl is-active {UNITS}").split() == ["active", "active"]
    assert not services & set(host.run(f"systemctl show --value -p MainPID {UNITS}").split())

    killed = record_by_hand(host, children, abandoned)
    host.run(f"kill -KILL {killed.pid_inside}")
    killed.wait()
    assert is_traced(host, abandoned)
    host.run(host.removal)
    assert not any(is_traced(host, pid) for pid in (recorded, by_hand, abandoned))
    assert not host.run(
        "systemctl list-units --all --no-legend 'leaktop*'; find /etc/systemd -name 'leaktop*'"
    )
    assert first in host.run("ls /var/lib/leaktop/*.leaktop")
    assert "by-hand" in host.run("cat /etc/leaktop/watch.conf*")


def test_neither_ends_a_command_that_leaktop_runs(host, children):
    children.append(running := Child(host.command("leaktop run -- cat 2>/dev/null")))
    assert running.ask("there") == "there"
    for change in (host.upgrade, host.removal):
        refused = host.attempt(change)
        assert refused.returncode and "is running a command" in refused.stdout
    assert running.ask("still there") == "still there"
    running.stdin.close()
    assert running.wait() == 0
    host.run(host.upgrade)
