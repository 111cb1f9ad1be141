import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.model import Frame
from tracer.symbols.demangle import demangle
from tracer.symbols.root import Root
from tracer.symbols.runtimes import lead_index
from tracer.symbols.tables import CODE, covering
from tracer.target.symbol_table import SYMBOL, SymbolTable


def test_demangling():
    expected = {
        "_ZN9LogReader6reopenEi": "LogReader::reopen(int)",
        "_ZN9LogReader6reopenEi.isra.0.cold": "LogReader::reopen(int)",
        "_ZTV3Job": "vtable for Job",
        "_ZN4pool3Job4load17h0123456789abcdefE.llvm.42": "pool::Job::load",
        "_ZN4pool12Job$LT$T$GT$4load17h0123456789abcdefE": "pool::Job<T>::load",
        "_RNvNtCs1234_4pool3job4load": "pool::job::load",
        "fdopen@@GLIBC_2.2.5": "fdopen",
        "parse.constprop.0": "parse",
        "runtime.main": "runtime.main",
        "i": "i",
        "_Znonsense": "_Znonsense",
        "_Rnonsense": "_Rnonsense",
        "_Z1a\n_Z1bv": "_Z1a\n_Z1bv",
        "_Z2év": "é()",
    }
    assert demangle(expected) == expected


def test_a_name_that_expands_without_end_stays_mangled():
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    doubling = "_Z1a1PIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in digits)
    assert demangle([doubling, "_Z1zv"]) == {doubling: doubling, "_Z1zv": "z()"}


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), max_size=12))
def test_an_address_gets_the_innermost_symbol_that_holds_it_or_none(spans):
    entries = np.array([(2 * i, 2, 0, 1, start, size) for i, (start, size) in enumerate(spans)], SYMBOL)
    names = "abcdefghijkl"
    found = covering(SymbolTable(entries, "\0".join(names).encode()), CODE, range(90))
    for address in range(90):
        holders = [
            (address - start, name)
            for name, (start, size) in zip(names, spans)
            if 0 <= address - start < size
        ]
        assert found.get(address) == (min(holders)[::-1] if holders else None)


def frame(function, module="/usr/sbin/daemon", file=None):
    return Frame(function, module, 1, file)


@pytest.mark.parametrize(
    "runtime",
    [
        frame(None, "/lib64/libc-2.28.so"),
        frame("opendir", "/lib/x86_64-linux-gnu/libc.so.6"),
        frame(None, "/lib64/libstdc++.so.6.0.25"),
        frame(None, "/lib64/libgcc_s-8-20210514.so.1"),
        frame(None, "/lib/ld-musl-x86_64.so.1"),
        frame(None, "/usr/lib/libtcmalloc_minimal.so.4.5.10"),
        frame("operator new[](unsigned long)"),
        frame("strdup"),
        frame("void std::vector<Job*, std::allocator<Job*> >::_M_realloc_insert<Job*>(Job*&&)"),
        frame("Job* std::__do_uninit_copy<Job const*, Job*>(Job const*, Job const*, Job*)"),
        frame("std::map<int, Job>::operator[](int const&)"),
        frame("Text<char> std::operator+<char>(Text<char> const&, char const*)"),
        frame("std::function<void (int)>::operator()(int) const"),
        frame("__gnu_cxx::new_allocator<char>::allocate(unsigned long, void const*)"),
        frame("allocate", file="/usr/include/c++/12/bits/new_allocator.h"),
        frame("alloc::raw_vec::finish_grow"),
        frame("<alloc::vec::Vec<pool::Job> as core::clone::Clone>::clone"),
        frame("<T as alloc::string::ToString>::to_string"),
        frame("__rust_alloc"),
    ],
)
def test_the_runtimes_do_not_lead(runtime):
    assert lead_index([runtime, frame("main")]) == 1


@pytest.mark.parametrize(
    "own",
    [
        frame(None),
        frame("insert_macro", "/usr/lib/libcondor_utils_23_9_6.so"),
        frame("CRYPTO_malloc", "/usr/lib/libcrypto.so.3"),
        frame(None, "/usr/lib/libc-client.so.2007e"),
        frame("std::vector<int, std::allocator<int> > parse<int>(std::string const&)"),
        frame("std::string (anonymous namespace)::join<char>(char)"),
        frame("Job::operator std::string() const"),
        frame("Pool::operator<(std::string const&) const"),
        frame("core::Scheduler::run()"),
        frame("<pool::Job as core::clone::Clone>::clone"),
        frame("<alloc::vec::Vec<u8> as pool::Decode>::decode"),
        frame("mi_open_table", "/usr/sbin/mariadbd"),
        Frame("strdup", None, None, "job.py", 1, "python"),
    ],
)
def test_the_program_leads(own):
    assert lead_index([own, frame("main")]) == 0


def test_a_stack_of_runtime_frames_is_led_by_its_first_name():
    libc = "/lib64/libc.so.6"
    assert lead_index([frame(None, libc), frame("getaddrinfo", libc)]) == 1
    assert lead_index([frame(None, libc)]) == lead_index([]) == 0


@pytest.fixture
def jail(tmp_path):
    (tmp_path / "jail" / "usr").mkdir(parents=True)
    (tmp_path / "file").write_text("outside")
    (tmp_path / "jail" / "file").write_text("inside")
    yield (root := Root(str(tmp_path / "jail")))
    root.close()


@pytest.mark.parametrize("target", ["/file", "../../file", "/../../usr/../../file", "up/../../file"])
def test_links_resolve_inside_the_root(jail, tmp_path, target):
    (tmp_path / "jail/usr/link").symlink_to(target)
    (tmp_path / "jail/usr/up").symlink_to("..")
    with jail.open("/usr/link") as file:
        assert file.read() == b"inside"


@pytest.mark.parametrize("path", ["/pipe", "/loop", "/usr", "/", "/missing", "/file/below"])
def test_only_regular_files_open_and_no_descriptor_is_left(jail, tmp_path, path):
    os.mkfifo(tmp_path / "jail/pipe")
    (tmp_path / "jail/loop").symlink_to("loop")
    before = set(os.listdir("/proc/self/fd"))
    with pytest.raises(OSError):
        jail.open(path)
    assert set(os.listdir("/proc/self/fd")) <= before
