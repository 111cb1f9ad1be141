"""Jobs, slots and containers as targets, and jobs whose files are on a user's FUSE mount."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cgroups import cgroup
from tests.support import PATIENCE, leaktop, require_tool, sites_through, wait_until
from tracer.errors import NoSuchTarget
from tracer.target import fuse, lookup
from tracer.target.jobs import read_job_id, read_owners
from tracer.target.modules import Modules
from tracer.target.process import Process
from tracer.target.tree import Tree

pytestmark = pytest.mark.usefixtures("root")

NOBODY = 65534
SUBMIT = """
executable = /bin/sh
arguments = /pool/work/job$(ProcId).sh $(claim)
claim = Starting a VANILLA universe job with ID: FIRST
environment = "_CONDOR_SLOT=slot1_1"
transfer_executable = false
should_transfer_files = no
request_memory = 512
queue 3
"""
# The third job says that it is the first, in every place where a job can.
SCRIPTS = (
    "exec ./grid_job . first daemon",
    "./grid_job . second leak; true",
    "echo ProcId = 0 >$_CONDOR_JOB_AD; exec ./grid_job . third",
)


def pid_in(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"), path.name)
    return int(path.read_text())


def pids_of(target):
    return [each.pid for each in lookup.select(target).processes]


def document_of(*arguments):
    done = leaktop(*arguments, "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def group_called(name):
    """Gives its directory. Whatever is left in it is ended."""
    with cgroup("memory") as outer:
        (directory := outer.directory / name).mkdir()
        try:
            yield directory
        finally:
            for pid in (directory / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            wait_until(lambda: not (directory / "cgroup.procs").read_text(), "the group to empty")
            directory.rmdir()


def test_of_three_jobs_the_one_that_leaks_is_named_and_traced(lab, build, attach):
    cluster = os.getpid()  # no other pool on this host has these ids and slots
    names = f"SCHEDD_CLUSTER_INITIAL_VALUE={cluster}", f"STARTD_RESOURCE_PREFIX=slot{cluster}_"
    lab.start("startd", "NUM_CPUS=3", *names)
    ids = [f"{cluster}.{number}" for number in range(3)]
    work = lab.directory / "root/pool/work"
    shutil.copy(build("grid_job.c"), work)
    (work / "jobs.sub").write_text(SUBMIT.replace("FIRST", ids[0]))
    for number, script in enumerate(SCRIPTS):
        (work / f"job{number}.sh").write_text(script)
    lab.schedd("run", "condor_submit", "jobs.sub")
    first, second, third = (pid_in(work / f"{name}.pid") for name in ("first", "second", "third"))

    def slots():
        return dict(map(str.split, lab.schedd("run", "condor_q", "-af", "ProcId", "RemoteHost").splitlines()))

    wait_until(lambda: "undefined" not in slots().values(), "the schedd to know the slots")
    slot = {number: name.partition("@")[0] for number, name in slots().items()}
    startd = lab.schedd("pid", "startd").strip()
    rows = document_of("mem", "--tree", startd, "--duration", 8)["processes"]
    leaking = {"id": ids[1], "slot": slot["1"], "owner": "submitter"}
    assert [(row["pid"], row["job"]) for row in rows if row["verdict"] == "growing"] == [(second, leaking)]
    jobs = {row["pid"]: row["job"] and row["job"]["id"] for row in rows}
    assert (jobs[first], jobs[third]) == (ids[0], ids[2])
    assert {row["job"] for row in rows if row["name"].startswith("condor_")} == {None}
    text = " ".join(leaktop("mem", "--tree", startd).stdout.split())
    assert (
        f"[{ids[1]} {slot['1']} submitter] grid_job" in text and "no control group for 3 of the jobs" in text
    )

    tracer = attach(f"job:{ids[1]}", "--duration", 4)
    document = tracer.result()
    assert (document["target"]["pid"], document["target"]["job"]) == (second, leaking)
    assert sites_through(document, "lose_an_event")
    assert [each["job"] for each in document["processes"]] == [leaking] * 2  # with its shell
    assert pids_of(f"slot:{slot['2']}") == pids_of(f"SLOT:{slot['2']}@localhost") == [third]
    with pytest.raises(lookup.AmbiguousTarget, match=f"3 jobs match.*job {ids[2]} of submitter"):
        lookup.select(f"job:{cluster}")
    with pytest.raises(NoSuchTarget) as refusal:
        lookup.select(f"job:{cluster}.7")
    assert f"job {ids[1]} of submitter in {slot['1']}" in refusal.value.remedy

    # The lab's starter makes no control groups, so the job is put into one that is named as HTCondor's are.
    with group_called(f"_pool_execute_{slot['0']}@localhost") as group:
        for pid in pids_of(f"job:{ids[0]}"):
            (group / "cgroup.procs").write_text(str(pid))
        (work / "first.go").touch()
        daemon = pid_in(work / "first.daemon")
        for target in (f"job:{ids[0]}", startd):
            rows = document_of("mem", "--tree", target)["processes"]
            assert {row["pid"] for row in rows if row["job"] and row["job"]["id"] == ids[0]} == {
                first,
                daemon,
            }


def test_a_shared_log_gives_each_starter_its_own_job():
    log = b"""\
12/31/26 03:10:14 (pid:7) ** PID = 7 RealUID = 0
12/31/26 03:10:14 (pid:7) Starting a VANILLA universe job with ID: 1.0
12/31/26 04:10:14 (pid:7) ** PID = 7 RealUID = 0
12/31/26 04:10:14 (pid:8) ** PID = 8 RealUID = 0
12/31/26 04:10:15 (pid:8) About to exec sh Starting a VANILLA universe job with ID: 6.6
12/31/26 04:10:15 (pid:8) Starting a VANILLA universe job with ID: 2.0
1798687469.123 (fd:5) (pid:7) (D_ALWAYS) Starting a JAVA universe job with ID: 3.4
""".splitlines(keepends=True)
    assert [read_job_id(log, pid) for pid in (7, 8, 9)] == ["3.4", "2.0", None]
    assert read_job_id(log[:-1], 7) is None
    claims = [b"12/31/26 03:10:14 slot1_1: Remote owner is %s@example.org\n" % name for name in (b"a", b"b")]
    assert read_owners(claims) == {"slot1_1": "b"}


def test_a_users_own_starter_names_no_job(start):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        starter = shutil.copy("/bin/sh", f"{folder}/condor_starter")
        script = "echo ready; cat; true"
        start(starter, "-c", script, "-a", "slot77", user=NOBODY)
        real = start(starter, "-c", script, "-a", "slot78")
        wait_until(lambda: Path(f"/proc/{real.pid}/task/{real.pid}/children").read_text(), "its child")
        wait_until(lambda: leaktop("mem", "slot:slot78").returncode == 0, "the child to exec")
        assert "No HTCondor job" in leaktop("mem", "slot:slot77").stderr


DAEMONIZING = "echo ready; read _; exec 3<&0; sh -c 'cat <&3 & echo $!'; read _"


@pytest.mark.parametrize("name", ["docker-{}.scope", "{}"])
def test_a_container_is_all_that_is_in_its_group(start, name):
    identity = os.urandom(32).hex()
    with group_called(name.format(identity)) as group:
        shell = start("sh", "-c", f"echo $$ >{group}/cgroup.procs; {DAEMONIZING}")
        daemon = int(shell.ask(""))
        assert pids_of(f"container:{identity[:12]}") == [daemon, shell.pid]
        assert pids_of(f"container:containerd://{identity.upper()}") == [daemon, shell.pid]
        with pytest.raises(NoSuchTarget, match="No running container"):
            lookup.select(f"container:{identity[1:13]}")


def test_a_tree_has_the_daemons_of_a_group_that_was_made_for_it_and_of_no_other(start):
    with group_called("batch") as group:
        command = "sh", "-c", f"echo $$ >{group}/cgroup.procs; {DAEMONIZING}"
        founder = start(*command)
        wait_until(lambda: lookup.age_of(lookup.select(str(founder.pid)).processes[0]) > 0.02, "a later tick")
        guest = start(*command)
        daemon = int(founder.ask(""))
        trees = {each.pid: Tree(lookup.select(str(each.pid)).processes) for each in (founder, guest)}
        assert daemon in [each.pid for each in trees[founder.pid].members()]
        assert [each.pid for each in trees[guest.pid].members()] == [guest.pid]


# /dev/fuse is made here, as on a host without udev only root may open the real one.
ON_FUSE = """
mount -t tmpfs devices devices && mknod -m 666 devices/fuse c 10 229 && mount --bind devices/fuse /dev/fuse &&
exec setpriv --reuid={0} --regid={0} --clear-groups unshare --map-root-user --mount --pid --kill-child sh -c '
squashfuse {1} image mounted && exec chroot mounted /family'
"""


@pytest.mark.parametrize("options", ["-o allow_other", ""], ids=["for its namespace", "for its user"])
def test_a_program_on_a_users_fuse_mount_is_traced_and_scanned(build, start, attach, options, monkeypatch):
    require_tool("squashfuse")
    with tempfile.TemporaryDirectory() as name:
        os.chmod(folder := Path(name), 0o755)
        for each in ("files", "mounted", "devices"):
            (folder / each).mkdir()
        os.chown(folder / "mounted", NOBODY, NOBODY)
        program = shutil.copy(build("family.c"), folder / "files")
        libraries = [word for word in subprocess.check_output(["ldd", program]).split() if b"/" in word]
        subprocess.run(["cp", "--parents", "--dereference", *libraries, "files"], cwd=folder, check=True)
        packing = ["mksquashfs", "files", "image", "-quiet", "-no-progress", "-noD", "-noF"]
        subprocess.run(packing, cwd=folder, check=True, timeout=PATIENCE)
        job = start("unshare", "--mount", "sh", "-c", ON_FUSE.format(NOBODY, options), cwd=folder)
        pid = int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text())
        with pytest.raises(PermissionError):
            os.stat(f"/proc/{pid}/exe")
        tracer = attach(pid, "--scan")
        job.ask("leak 50")
        document = tracer.finish()
        (site,) = sites_through(document, "leak_on_request")
        assert document["engine"] == "gate" and site["stack_complete"] and site["frames"][0]["line"]
        assert site["reachability"] and document["blind_spots"] == []

        # The user's server stops answering. A process in a namespace of pids has it as its child.
        server = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        monkeypatch.setattr(fuse, "_PATIENCE_SECONDS", 0.5)
        os.kill(server, signal.SIGSTOP)
        try:
            with Process(pid) as process:
                reasons = Modules(process).unreadable.values()
        finally:
            os.kill(server, signal.SIGCONT)
        assert reasons and all("does not answer" in reason for reason in reasons)
