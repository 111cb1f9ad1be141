import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.model import Frame
from tracer.views.names import call_chain, frame_line, frame_name, shorten

STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >"


@pytest.mark.parametrize(
    ("function", "short"),
    [
        ("main", "main"),
        ("LogReader::reopen(int) const", "LogReader::reopen"),
        (f"{STRING}::_M_mutate(unsigned long, char const*)", "std::string::_M_mutate"),
        ("std::basic_string<wchar_t, T>::append(int)", "std::basic_string<>::append"),
        ("void std::vector<A, B<A> >::emplace<A const&>(A*)", "std::vector<>::emplace<>"),
        ("std::pair<A, bool> const* Map<A>::find<int>(int) const &", "Map<>::find<>"),
        ("operator new[](unsigned long)", "operator new[]"),
        ("Less::operator()(A const&, A const&) const", "Less::operator()"),
        ("bool operator< <A>(A const&, A const&)", "operator<<>"),
        ("Log::operator<<(char const*)", "Log::operator<<"),
        ("Pointer<A>::operator->() const", "Pointer<>::operator->"),
        ("Name::operator char const*() const", "Name::operator char const*"),
        ("(anonymous namespace)::parse[abi:cxx11](int) [clone .cold]", "parse"),
        (
            "Loop::run(int) const::{lambda(A<int>)#2}::operator()(A<int>) const",
            "Loop::run::{lambda}::operator()",
        ),
        ("non-virtual thunk to Sock::close()", "non-virtual thunk to Sock::close"),
        ("install(void (*)(int), int)", "install"),
        ("alloc::vec::Vec<T>::push::h0123456789abcdef", "alloc::vec::Vec<>::push"),
        ("<Job as Clone>::clone", "<Job as Clone>::clone"),
        ("unbalanced<A(", "unbalanced<A("),
    ],
)
def test_shorten(function, short):
    assert shorten(function) == short


@given(st.text(min_size=1) | st.text("<>(){} :ab\0\x1b", min_size=1))
def test_any_name_stays_printable_and_never_vanishes(function):
    assert shorten(function).isprintable() and shorten(function)


def test_a_frame_without_a_symbol_is_its_module_and_offset():
    assert frame_line(Frame(None, "/usr/sbin/queued", 0xBEEF)) == "queued+0xbeef"
    assert frame_name(Frame(None, None, None)) == "[unknown]"


def test_a_python_frame_keeps_its_name_and_line():
    assert (
        frame_line(Frame("f.<locals>.g", None, None, "/a/b.py", 7, "python"))
        == "f.<locals>.g  b.py:7  [python]"
    )


def test_a_chain_holds_whole_names_only():
    frames = [Frame(name, None, None) for name in ("inner()", "middle()", "outer()")]
    assert call_chain(frames, 16) == "inner < middle"
    assert call_chain(frames, 2) == "inner"
