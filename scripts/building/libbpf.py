"""Provides the libbpf that leaktop carries.

Best is to compile it, with libelf and zlib, from the sources that the machine's apt offers: the result is
one file that runs on glibc 2.28. Failing that, the machine's own libraries are copied, which may need more.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ZIG_CC = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-linux-gnu.2.28", "-O2", "-fPIC"]
LICENCES = {
    "libbpf": ["LICENSE.BSD-2-Clause"],
    "elfutils": ["COPYING", "COPYING-LGPLV3"],
    "zlib": ["README"],  # it ends with the licence, in every release
}
PART_OF_GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread))\.so")
APT_SECONDS = 300


def _apt_options(work: Path) -> list[str]:
    """The machine's repositories as source repositories, with state of their own, so no root is needed."""
    for directory in ("sources", "lists/partial", "cache"):
        (work / directory).mkdir(parents=True)
    for path in [*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt/sources.list.d").glob("*")]:
        if os.access(path, os.R_OK) and path.suffix in (".list", ".sources"):
            text = re.sub(r"(?m)^[ \t]*deb(?=\s)", "deb-src", path.read_text(errors="replace"))
            (work / "sources" / path.name).write_text(re.sub(r"(?mi)^Types:.*", "Types: deb-src", text))
    (work / "apt.conf").write_text(
        f'Dir::Etc::SourceList "/dev/null"; Dir::Etc::SourceParts "{work}/sources";\n'
        f'Dir::State::Lists "{work}/lists"; Dir::Cache "{work}/cache";\n'
        'Acquire::Languages "none"; Acquire::Retries "1"; Acquire::http::Timeout "20";\n'
        "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    return ["-qq", "-c", str(work / "apt.conf")]


def _download(name: str, options: list[str], work: Path) -> Path:
    """The newest version that is really there: a mirror's index can be ahead of its files."""
    listing = subprocess.run(
        ["apt-cache", *options, "showsrc", "--only-source", name], capture_output=True, text=True
    )
    versions = sorted(set(re.findall(r"(?m)^Version: (\S+)", listing.stdout)), key=_numbers, reverse=True)
    why = "apt's repositories offer none"
    for version in versions:
        command = ["apt-get", *options, "source", "--download-only", "--only-source", f"{name}={version}"]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=APT_SECONDS)
        if done.returncode == 0:
            [archive] = [path for path in work.glob(f"{name}_*.orig.tar.*") if path.suffix != ".asc"]
            return archive
        why = done.stderr
        for partial in work.glob(f"{name}_*"):
            partial.unlink()
    raise OSError(f"No source of {name}: {why}")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.rpartition(":")[2])]


def _fetch_sources(work: Path) -> dict[str, Path]:
    options = _apt_options(work)
    # One unreachable repository fails the update, though the others will do.
    subprocess.run(["apt-get", *options, "update"], capture_output=True, timeout=APT_SECONDS)
    trees = {}
    for name in LICENCES:
        archive = _download(name, options, work)
        with tarfile.open(archive) as contents:
            if hasattr(tarfile, "data_filter"):
                contents.extraction_filter = tarfile.data_filter
            contents.extractall(work / name, (member for member in contents if "/tests/" not in member.name))
        [trees[name]] = (work / name).iterdir()
    return trees


def _compile(trees: dict[str, Path], work: Path, output: Path) -> None:
    libbpf, elfutils, zlib = (trees[name] for name in LICENCES)
    shutil.copy(HERE / "elfutils_config.h", work / "config.h")
    helpers = [path for name in ("next_prime", "eu-search") for path in elfutils.glob(f"lib/{name}.c")]
    libraries: dict[str, list[str | Path]] = {
        "zlib": [*zlib.glob("*.c"), "-DHAVE_UNISTD_H"],
        "libelf": [
            *elfutils.glob("libelf/*.c"),
            *helpers,
            "-DHAVE_CONFIG_H",
            f"-I{work}",
            f"-I{elfutils}/lib",
        ],
        "libbpf": [*libbpf.glob("src/*.c"), f"-I{libbpf}/include", f"-I{libbpf}/include/uapi"],
    }
    common = [
        "-w",
        "-g0",
        "-D_LARGEFILE64_SOURCE",
        f"-I{zlib}",
        f"-I{elfutils}/libelf",
        f"-ffile-prefix-map={work}=.",
    ]
    objects = [work / f"{name}.o" for name in libraries]
    for inputs, target in zip(libraries.values(), objects):
        subprocess.run([*ZIG_CC, *common, "-r", *inputs, "-o", target], check=True, capture_output=True)
    (work / "exports").write_text("{ global: bpf_*; btf_*; libbpf_*; ring_buffer_*; local: *; };")
    link = ["-shared", "-s", "-Wl,-z,defs", f"-Wl,--version-script={work}/exports"]
    subprocess.run([*ZIG_CC, *link, *objects, "-o", output / "libbpf.so"], check=True, capture_output=True)


def _from_source(work: Path, output: Path) -> None:
    trees = _fetch_sources(work)
    _compile(trees, work, output)
    for name, files in LICENCES.items():
        for file in files:
            shutil.copy(trees[name] / file, output / "licenses" / f"{trees[name].name}-{file}")


def _installed() -> Path:
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin:/bin") or "ldconfig"
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True).stdout
    found = re.findall(r"(?m)^\s*(libbpf\.so\.\d+) \(.*x86-64.*\) => (.*)$", listing)
    if not found:
        raise SystemExit(
            "leaktop's build needs libbpf, and this machine has neither it nor access to its source.\n"
            "Install it (dnf install libbpf, or apt-get install libbpf1) and try again."
        )
    return Path(max(found)[1])


def _licence_files(library: Path) -> list[Path]:
    """As the package manager records them."""
    if shutil.which("dpkg-query"):
        command = ["dpkg-query", "--search", f"*/{library.resolve().name}"]
        owner = subprocess.run(command, capture_output=True, text=True).stdout.partition(":")[0]
        paths = [f"/usr/share/doc/{owner}/copyright"]
    elif shutil.which("rpm"):
        command = ["rpm", "--query", "--licensefiles", "--file", str(library)]
        paths = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    else:
        paths = []
    return [Path(path) for path in paths if os.path.isfile(path)]


def _from_this_machine(work: Path, output: Path) -> None:
    libbpf = _installed()
    listing = subprocess.run(["ldd", libbpf], check=True, capture_output=True, text=True).stdout
    needed = [Path(path) for path in re.findall(r"=> (/\S+)", listing)]
    copies = []
    for library in [libbpf, *(path for path in needed if not PART_OF_GLIBC.match(path.name))]:
        copies.append(shutil.copy(library, output / library.name))
        for licence in _licence_files(library):
            shutil.copy(licence, output / "licenses" / f"{library.name}-{licence.name}")
    # An empty library that names them all makes the loader take the copies beside it, with no patching.
    (work / "empty.c").touch()
    link = ["-shared", "-s", "-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed", work / "empty.c", *copies]
    subprocess.run([*ZIG_CC, *link, "-o", output / "libbpf.so"], check=True)


def _attempt(source: bool, output: Path) -> None:
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory(dir=output) as staged:
        Path(staged, "licenses").mkdir()
        (_from_source if source else _from_this_machine)(Path(work), Path(staged))
        shutil.rmtree(output / "licenses", ignore_errors=True)
        for path in Path(staged).iterdir():
            path.replace(output / path.name)


def provide(output: Path) -> None:
    """LEAKTOP_LIBBPF=source or =system allows only that way."""
    way = os.environ.get("LEAKTOP_LIBBPF", "")
    if way not in ("", "source", "system"):
        raise SystemExit(f"LEAKTOP_LIBBPF is {way!r}; it can be 'source' or 'system'.")
    if way == "source" or (not way and shutil.which("apt-get")):
        try:
            return _attempt(True, output)
        except (OSError, ValueError, subprocess.SubprocessError, tarfile.TarError) as error:
            detail = (getattr(error, "stderr", None) or str(error).encode()).decode(errors="replace")
            print(f"libbpf could not be built from source:\n{detail[-2000:]}", file=sys.stderr)
            if way:
                raise SystemExit(1) from None
            print("Taking this machine's libbpf instead.", file=sys.stderr)
    return _attempt(False, output)
