"""Denials by a real SELinux. This loads a policy, so only scripts/kernels runs it, inside its guest.

The policy knows only the permissions that tracing turns on, and allows all others. It is the targeted
policy in small: a daemon may not execute a memory file, and HTCondor's module makes its daemons permissive.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.engines import Traced
from tests.support import require, require_tool
from tracer.session.doctor import conclusion
from tracer.session.doctor.host import examine_host
from tracer.session.doctor.target import examine_target

pytestmark = pytest.mark.kernels

SELINUX = Path("/sys/fs/selinux")
FORMAT = "31"  # the version of binary policy that EL8 uses
POLICY = """
(mls true) (handleunknown allow)
(class process (transition dyntransition ptrace))
(class file (read write map execute))
(class bpf (map_create map_read map_write prog_load prog_run))
(class perf_event (open cpu kernel tracepoint read write))
(classorder (process file bpf perf_event))
(sensitivity s0) (sensitivityorder (s0)) (levelrange all_levels ((s0) (s0)))
(user system_u) (role system_r) (role object_r) (userrole system_u system_r) (userrole system_u object_r)
(userlevel system_u (s0)) (userrange system_u all_levels)
(type admin_t) (type daemon_t) (type schedd_t) (type disk_t) (type tmpfs_t) (type daemon_tmpfs_t)
(typeattribute domain) (typeattributeset domain (admin_t daemon_t schedd_t))
(typeattribute any) (typeattributeset any (all))
(roletype system_r domain) (roletype object_r any)
(context disk (system_u object_r disk_t all_levels))
(sid kernel) (sid security) (sid unlabeled) (sid fs) (sid file) (sidorder (kernel security unlabeled fs file))
(sidcontext kernel (system_u system_r admin_t all_levels))
(sidcontext security disk) (sidcontext unlabeled disk) (sidcontext fs disk) (sidcontext file disk)
(fsuse trans tmpfs (system_u object_r tmpfs_t all_levels))

(allow domain disk_t (file (all)))
(allow admin_t any (file (all)))
(allow admin_t domain (process (transition dyntransition)))
(typetransition daemon_t tmpfs_t file daemon_tmpfs_t)
(allow daemon_t daemon_tmpfs_t (file (read write map)))
(typepermissive schedd_t)
(booleanif deny_ptrace (false (allow admin_t domain (process (ptrace)))))
"""
PTRACE, NO_PTRACE = "(boolean deny_ptrace false)", "(boolean deny_ptrace true)"
BPF, PROBES = "(allow admin_t self (bpf (all)))", "(allow admin_t self (perf_event (all)))"


@pytest.fixture
def enforce(root, tmp_path):
    """enforce(rule...) loads the policy with those rules."""
    assert os.environ.get("LEAKTOP_TEST_GUEST"), "this would replace the machine's policy"
    require_tool("secilc")
    require(SELINUX.exists(), "a kernel with SELinux")
    if not (SELINUX / "load").exists():
        subprocess.run(["mount", "-t", "selinuxfs", "none", SELINUX], check=True)

    def load(*rules):
        (tmp_path / "policy.cil").write_text("\n".join([POLICY, *rules]))
        subprocess.run(["secilc", "-c", FORMAT, "-o", "policy", "policy.cil"], cwd=tmp_path, check=True)
        (SELINUX / "load").write_bytes((tmp_path / "policy").read_bytes())
        # A load keeps each boolean as it was.
        (SELINUX / "booleans" / "deny_ptrace").write_text(str(int(NO_PTRACE in rules)))
        (SELINUX / "commit_pending_bools").write_text("1")
        (SELINUX / "enforce").write_text("1")

    yield load
    (SELINUX / "enforce").write_text("0")


@pytest.fixture
def confined(build, start):
    program = build("limited.c", "-fno-builtin")

    def start_in(domain):
        context = f"system_u:system_r:{domain}:s0"
        return start("sh", "-c", f"echo -n {context} >/proc/self/attr/exec && exec {program}")

    return start_in


def selinux_check(target):
    [check] = [check for check in examine_target(target.pid) if check.subject == "SELinux"]
    return check


def rule_of(remedy):
    return re.search(r"echo '(.*)' >> leaktop.cil", remedy)[1]


def trace(target):
    """Gives the engine that named its leak, and what leaktop said."""
    with Traced(target) as traced:
        assert target.ask("leak") == "ok" and "site_leak" in traced.held()
        return traced.engine.name, " ".join(traced.engine.notices)


def test_a_confined_daemon_is_unharmed_and_the_remedy_lets_the_gate_in(enforce, confined):
    enforce(PTRACE, BPF, PROBES)
    target, denial = confined("daemon_t"), "SELinux denies { execute } to daemon_t on daemon_tmpfs_t:file."
    check = selinux_check(target)
    assert denial in check.finding and "only with the uprobe engine" in conclusion([check])[1]
    engine, said = trace(target)
    assert engine == "uprobe" and denial in said
    assert "leaktop" not in Path(f"/proc/{target.pid}/maps").read_text().replace(os.getcwd(), "")
    enforce(PTRACE, BPF, PROBES, rule_of(check.remedy))
    assert selinux_check(target).state == "ok" and trace(target)[0] == "gate"


def test_a_permissive_daemon_takes_the_gate_and_deny_ptrace_is_named(enforce, confined):
    enforce(PTRACE, BPF, PROBES)
    target = confined("schedd_t")
    check = selinux_check(target)
    assert check.state == "ok" and "only log" in check.finding and trace(target)[0] == "gate"
    enforce(NO_PTRACE, BPF, PROBES)
    remedies = [check.remedy for check in examine_target(target.pid) if check.subject == "SELinux"]
    assert "setsebool deny_ptrace off" in remedies[0] and trace(target)[0] == "uprobe"


def test_the_remedies_for_a_confined_leaktop_work(enforce):
    def remedy_for(subject):
        check = next(check for check in examine_host() if check.subject == subject)
        assert check.state == "failed" and "SELinux denies" in check.finding
        return rule_of(check.remedy)

    enforce(PTRACE)
    enforce(PTRACE, for_bpf := remedy_for("BPF"))
    enforce(PTRACE, for_bpf, remedy_for("uprobes"))
    assert next(check for check in examine_host() if check.subject == "gate").state == "ok"
