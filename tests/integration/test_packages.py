"""Tries the files of the rpm and the deb that scripts/test has built. scripts/test-packages installs them."""

import json
import re
import subprocess

import pytest

from tests.packages import IMPORT_EVERYTHING, SHORT_DEMO, assert_has_the_demos_leaks, package
from tests.support import PATIENCE, ROOT, require

pytestmark = pytest.mark.xdist_group("packages")

# The root has glibc 2.28, the other libraries that the rpm requires, and nothing else.
ON_THE_OLDEST_GLIBC = """
PATH=/usr/sbin:/usr/bin
root=$1 glibc=$2 runtime=$3
shift 3
mkdir -p "$root/lib64" "$root/run" "$root/tmp" "$root/usr/lib64"
mount --bind "$glibc" "$root/lib64"
for shared in /proc /sys /dev; do mkdir -p "$root$shared"; mount --bind "$shared" "$root$shared"; done
cp "$runtime/libstdc++.so.6" "$runtime/libgcc_s.so.1" "$runtime/libz.so.1" "$root/usr/lib64"
exec chroot "$root" "$@"
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rpm")
    command = ["bash", "-eo", "pipefail", "-c", 'rpm2cpio "$0" | cpio --quiet -id', package("rpm")]
    subprocess.run(command, cwd=directory, check=True)
    return directory


def files_under(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("extension", ["rpm", "deb"])
def test_it_is_at_most_60_megabytes(extension):
    assert package(extension).stat().st_size <= 60_000_000


def test_it_has_what_a_host_needs_and_only_root_can_change_it(unpacked):
    for name in (
        "etc/leaktop/watch.conf",
        "usr/lib/systemd/system/leaktop-watch.service",
        "usr/lib/systemd/system/leaktop@.service",
        "usr/share/bash-completion/completions/leaktop",
        "usr/share/doc/leaktop/contrib/htcondor/50-leaktop.conf",
        "usr/share/doc/leaktop/docs/install.md",
        "usr/share/man/man1/leaktop.1.gz",
    ):
        assert (unpacked / name).stat().st_size
    listing = subprocess.check_output(["rpm", "-qp", "--dump", package("rpm")], text=True)
    attributes = set(re.findall(r" (0\d+) (\w+) (\w+) \d \d \d+ \S+$", listing, re.MULTILINE))
    assert attributes == {(mode, "root", "root") for mode in ("040755", "0100755", "0100644")}


def test_all_that_it_carries_has_a_licence(unpacked):
    licences = unpacked / "usr/share/licenses/leaktop"
    listed = (licences / "README").read_text().rpartition("\n\n")[2].splitlines()
    without_text = {line.split()[1] for line in listed if not files_under(licences / line.split()[0])}
    assert without_text == {"blessing"}, "which is SQLite's, in the public domain"
    wheels = list(unpacked.rglob("*.dist-info"))
    names = {re.sub(r"[-_]", "", line.split()[0].lower()) for line in listed}
    assert wheels and {re.sub(r"[-_]", "", wheel.stem.lower()) for wheel in wheels} <= names
    assert {"python", "elfutils", "openssl", "libbpf"} <= {re.split(r"[- ]", line)[0] for line in listed}


def test_no_file_needs_a_newer_glibc(unpacked):
    binaries = [path for path in files_under(unpacked) if path.read_bytes()[:4] == b"\x7fELF"]
    headers = subprocess.check_output(["readelf", "--version-info", *binaries], text=True)
    assert max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", headers))) <= 28
    assert "GLIBC_ABI_DT_RELR" not in headers
    # These are the newest that the libstdc++ of EL8 has.
    assert max(map(int, re.findall(r"Name: GLIBCXX_3\.4\.(\d+)", headers))) <= 25
    assert max(map(int, re.findall(r"Name: CXXABI_1\.3\.(\d+)", headers))) <= 11


def test_it_finds_the_demos_leaks_on_the_oldest_glibc_and_writes_nothing_into_its_files(root, unpacked):
    glibc, runtime = ROOT / "build/glibc/oldest/lib64", ROOT / "build/python/oldest/lib"
    require(glibc.exists() and runtime.exists(), "the oldest glibc: run scripts/setup --tests")
    jail = ["unshare", "--mount", "--net", "sh", "-ec", ON_THE_OLDEST_GLIBC, "sh", unpacked, glibc, runtime]
    before = files_under(unpacked / "usr/lib")
    subprocess.run([*jail, "/usr/lib/leaktop/bin/python", "-Ic", IMPORT_EVERYTHING], check=True)
    output = subprocess.check_output([*jail, "/usr/bin/leaktop", *SHORT_DEMO], timeout=PATIENCE)
    assert_has_the_demos_leaks(json.loads(output))
    assert files_under(unpacked / "usr/lib") == before
