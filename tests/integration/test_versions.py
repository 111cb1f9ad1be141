"""A report says which system and which package it is about."""

import os
import shutil
import subprocess

from tests.support import require_tool
from tracer.session.versions import package_of
from tracer.target.process import Process


def test_a_run_names_the_system_and_the_programs_package(start, attach):
    require_tool("dpkg-query")
    target = start("cat", ready=False)
    assert target.ask("ready") == "ready"
    versions = attach(target.pid).finish()["target"]["versions"]
    script = ". /etc/os-release; echo $PRETTY_NAME; dpkg-query -W coreutils"
    system, package = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    assert (versions["system"], versions["package"]) == (system, package.replace("\t", " "))
    assert versions["kernel"] == os.uname().release


def test_a_program_that_only_has_a_packaged_ones_path_gets_no_version(root, start):
    cat = os.path.realpath(shutil.which("cat"))
    script = f"mount --bind {shutil.which('sed')} {cat} && exec {cat} -u ''"
    target = start("unshare", "--mount", "sh", "-c", script, ready=False)
    assert target.ask("ready") == "ready"
    with Process(target.pid) as process:
        assert os.readlink(process.path("exe")) == cat and package_of(process) == ()
