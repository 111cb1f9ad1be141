"""Lays out the files of the rpm and the deb: leaktop, a Python of its own, and what goes with them.

    bundle.py WHEEL TREE

Python and elfutils come from conda-forge, whose builds run on an old glibc and from any directory. Of that
environment only the interpreter, most of its standard library, libdw and the libraries that these load are
kept. leaktop and its dependencies come from their wheels, but for drgn, which is a dependency only for the
sake of its libdw and brings 115 MB of other libraries.
"""

from __future__ import annotations

import email
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PYTHON = "3.13"
HOME = Path("usr/lib/leaktop")  # lifecycle.sh knows it too
GLIBC = "2.28"  # that of EL8
NUMPY = "numpy<2.4"  # later wheels need x86-64-v2, which EL8 does not, and a virtual CPU may lack
STANDARD_LIBRARY = Path(f"lib/python{PYTHON}")
SITE_PACKAGES = STANDARD_LIBRARY / "site-packages"

UNUSED_STANDARD_MODULES = [
    *("__pycache__", "config-*", "site-packages", "test", "_test*", "_ctypes_test*", "xx*", "_xx*"),
    *("curses", "_curses*", "readline.*", "_pyrepl", "idlelib", "tkinter", "_tkinter*", "turtle*"),
    *("ensurepip", "venv", "pydoc_data"),
]
UNUSED_IN_WHEELS = [
    "bin",
    "numpy/**/tests",
    "numpy/f2py",
    "numpy/_core/include",
    "numpy/**/lib/*.a",
    "**/*.pyi",
]
# Every host has these, since its package manager needs them. The packages depend on them.
HOST_LIBRARIES = {"libstdc++.so.6", "libgcc_s.so.1"}

# -I keeps root from running code that the environment or the current directory names.
LAUNCHER = f"#!/{HOME}/bin/python -I\nfrom tracer.cli import main\n\nmain()\n"
FROM_THE_CHECKOUT = {
    "contrib/systemd/*.service": "usr/lib/systemd/system",
    "contrib/systemd/*.conf": "etc/leaktop",
    "contrib/htcondor/*": "usr/share/doc/leaktop/contrib/htcondor",
    "contrib/prometheus/*": "usr/share/doc/leaktop/contrib/prometheus",
    "*.md": "usr/share/doc/leaktop",
    "docs/**/*.*": "usr/share/doc/leaktop/docs",
}


class Component(NamedTuple):
    """Somebody's work that the packages carry."""

    name: str
    licence: str
    texts: list[Path]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def files_under(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def create_environment(work: Path) -> Path:
    prefix = work / "environment"
    subprocess.run(
        [
            *("micromamba", "create", "--yes", "--quiet", "--no-pyc", "--override-channels"),
            *("--channel", "conda-forge", "--root-prefix", str(work / "mamba"), "--prefix", str(prefix)),
            *("--relocate-prefix", f"/{HOME}", f"python={PYTHON}", "elfutils"),
        ],
        env=os.environ | {"CONDA_OVERRIDE_GLIBC": GLIBC},
        check=True,
    )
    return prefix


def libraries_loaded_by(binaries: Iterable[Path], prefix: Path) -> set[Path]:
    """Those of the environment, directly or through one another."""
    found: set[Path] = set()
    waiting = list(binaries)
    while waiting:
        names = set(run("patchelf", "--print-needed", waiting.pop()).split()) - HOST_LIBRARIES
        new = {path for name in names if (path := prefix / "lib" / name).exists()} - found
        found |= new
        waiting += new
    return found


def add_python(prefix: Path, home: Path) -> list[Component]:
    ignore = shutil.ignore_patterns(*UNUSED_STANDARD_MODULES)
    shutil.copytree(prefix / STANDARD_LIBRARY, home / STANDARD_LIBRARY, ignore=ignore)
    extensions = [prefix / path.relative_to(home) for path in home.rglob("*.so")]
    binaries = {prefix / "bin/python", prefix / "lib/libdw.so.1", *extensions}
    binaries |= libraries_loaded_by(binaries, prefix)
    for source in binaries:
        copy(source, binary := home / source.relative_to(prefix))
        run("strip", binary)
        # conda's search path is an RPATH, which would also serve the host's libdebuginfod with our OpenSSL.
        # This makes it a RUNPATH, which serves only the file that has it.
        run("patchelf", "--set-rpath", f"$ORIGIN/{os.path.relpath(home / 'lib', binary.parent)}", binary)
    return list(conda_components(prefix, {path.resolve() for path in binaries}))


def conda_components(prefix: Path, carried: set[Path]) -> Iterator[Component]:
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_text())
        if carried & {prefix / name for name in record["files"]}:
            texts = files_under(Path(record["extracted_package_dir"], "info/licenses"))
            yield Component(f"{record['name']}-{record['version']}", record["license"], texts)


def requirements_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        [metadata] = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
        return email.message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])


def add_wheels(wheel: Path, prefix: Path, home: Path) -> None:
    site = home / SITE_PACKAGES
    platforms = [f"manylinux_{GLIBC.replace('.', '_')}_x86_64", "manylinux2014_x86_64"]
    # Run by the packages' own Python, so that the wheels and their dependencies are those for its version.
    install: list[str | Path] = [
        *(prefix / "bin/python", "-I", "-m", "pip", "install", "--quiet", "--no-compile", "--target", site),
        *("--root-user-action=ignore", "--only-binary=:all:", *(f"--platform={each}" for each in platforms)),
    ]
    wanted = [
        each for each in requirements_of(wheel) if not each.startswith("drgn") and "extra ==" not in each
    ]
    run(*install, NUMPY, *wanted)
    run(*install, "--no-deps", "--upgrade", wheel)
    for unused in [path for pattern in UNUSED_IN_WHEELS for path in site.glob(pattern)]:
        shutil.rmtree(unused) if unused.is_dir() else unused.unlink(missing_ok=True)
    for record in site.glob("*.dist-info/direct_url.json"):  # it names the build machine's directories
        record.unlink()


def wheel_components(site: Path) -> Iterator[Component]:
    for each in distributions(path=[str(site)]):
        metadata = each.metadata
        described = [site / path for path in each.files or () if path.parts[0].endswith(".dist-info")]
        texts = [path for path in described if "licen" in str(path.relative_to(site)).lower()]
        classifiers = [line for line in metadata.get_all("Classifier", []) if line.startswith("License ::")]
        names = [*metadata.get_all("License-Expression", []), *classifiers, *metadata.get_all("License", [])]
        licence = names[0].rpartition(" :: ")[2].splitlines()[0] if names else "see its text"
        # A few wheels have no text. Their metadata then names the licence and its holder.
        texts = texts or [path for path in described if path.name == "METADATA"]
        yield Component(f"{metadata['Name']}-{each.version}", licence, texts)
    built = site / "tracer/_built"
    yield Component(
        "libbpf", "BSD-2-Clause, with libelf (LGPL-3.0+) and zlib", files_under(built / "licenses")
    )
    yield Component("plotly.js", "MIT", [built / "plotly.LICENSE.txt"])


def write_licences(components: Iterable[Component], directory: Path) -> None:
    lines = [
        (ROOT / "LICENSE").read_text(),
        "This package carries the following. Their licences' texts are in /usr/share/licenses/leaktop.\n",
    ]
    for name, licence, texts in sorted(components, key=lambda each: each.name.lower()):
        lines.append(f"{name:<32} {licence}")
        for text in texts:
            copy(
                text, directory / name / text.relative_to(os.path.commonpath([each.parent for each in texts]))
            )
    (directory / "README").write_text("\n".join(lines) + "\n")


def add_system_files(tree: Path) -> None:
    (tree / "usr/bin").mkdir()
    (launcher := tree / "usr/bin/leaktop").write_text(LAUNCHER)
    launcher.chmod(0o755)
    (tree / HOME / SITE_PACKAGES / "share").rename(tree / "usr/share")  # the man page and the completions
    page = tree / "usr/share/man/man1/leaktop.1"
    page.with_suffix(".1.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
    page.unlink()
    for pattern, directory in FROM_THE_CHECKOUT.items():
        top = ROOT / os.path.dirname(pattern.partition("*")[0])
        for source in ROOT.glob(pattern):
            copy(source, tree / directory / source.relative_to(top))


def compile_modules(home: Path) -> None:
    """All of them, or else root's first run would write files that no removal takes away."""
    run(
        *(
            home / "bin/python",
            "-I",
            "-B",
            "-m",
            "compileall",
            "-q",
            "-f",
            "--invalidation-mode=unchecked-hash",
        ),
        *("-s", home, "-p", f"/{HOME}", home / STANDARD_LIBRARY),
    )


def set_modes(tree: Path) -> None:
    """Root runs these files, so only root may write them, whatever mode they came with."""
    run("chmod", "-R", "u=rwX,go=rX", tree)


def bundle(wheel: Path, tree: Path) -> None:
    home = tree / HOME
    with tempfile.TemporaryDirectory() as work:
        prefix = create_environment(Path(work).resolve())
        components = add_python(prefix, home)
        add_wheels(wheel, prefix, home)
        add_system_files(tree)
        components += wheel_components(home / SITE_PACKAGES)
        write_licences(components, tree / "usr/share/licenses/leaktop")
    compile_modules(home)
    set_modes(tree)


if __name__ == "__main__":
    bundle(*(Path(argument).resolve() for argument in sys.argv[1:]))
