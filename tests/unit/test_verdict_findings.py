import pytest

from tests.simulation import stack_of
from tracer.analysis.findings import Names, finding_of, group
from tracer.analysis.objects import MAY_BE_A_BYSTANDER, with_their_contents
from tracer.model import Frame, Reachability, Site, Stack

LOOP = ("dispatch", "loop", "main")
OTHERS = [stack_of(f"work{index}", f"handler{index % 4}", *LOOP) for index in range(40)]


def grouped(*stacks, context=OTHERS):
    sites = [
        Site(index, stack, 1000, 10, verdict="growing", bytes_per_second=100 - index / 100, rate_error=3)
        for index, stack in enumerate(stacks)
    ]
    return group(sites, [*stacks, *context])


def members(findings):
    return [[site.id for site in finding.sites] for finding in findings]


def test_stacks_that_share_a_middle_part_are_one_finding_led_by_it():
    inner = [
        ("insert+1", "parse", "load", "set_factory+1"),
        ("insert+2", "parse", "load", "set_factory+1"),
        ("consume+1", "init", "create", "set_factory+2"),
        ("reserve", "consume+2", "init", "create", "set_factory+2"),
    ]
    routes = [("request", "direct", *LOOP), ("request", "deferred", *LOOP)]
    (finding,) = grouped(*(stack_of(*start, *route) for start in inner for route in routes))
    assert [frame.function for frame in finding.frames] == ["set_factory", "request"]
    assert finding.live_bytes == 8000 and finding.rate_error == pytest.approx(4 * 3 * 2**0.5)


@pytest.mark.parametrize("context", [OTHERS, []])
def test_leaks_that_share_only_the_event_loop_stay_apart(context):
    assert members(grouped(stack_of("a", *LOOP), stack_of("b", *LOOP), context=context)) == [[0], [1]]


def test_a_thread_of_its_own_does_not_tie_its_leaks_together():
    thread = ("poll_loop", "worker")
    assert len(grouped(stack_of("a", *thread), stack_of("b", *thread))) == 2


def test_shared_code_of_the_runtime_does_not_lead():
    inner = (stack_of(name, "std::map<int, int>::emplace()", "remember", *LOOP) for name in ("copy", "parse"))
    (finding,) = grouped(*inner)
    assert finding.frames[0].function == "remember"


def test_kinds_never_merge():
    assert len(grouped(stack_of("reopen", *LOOP), stack_of("reopen", *LOOP, kind="file"))) == 2


@pytest.mark.parametrize("wrapper, users", [("xmalloc", 0), ("make_buffer", 3)])
def test_leaks_that_share_only_a_wrapper_stay_apart(wrapper, users):
    context = [*OTHERS, *(stack_of(wrapper, f"user{index}", *LOOP) for index in range(users))]
    assert len(grouped(stack_of(wrapper, "a", *LOOP), stack_of(wrapper, "b", *LOOP), context=context)) == 2


@pytest.mark.parametrize("function", ["remember", "xstrdup"])
def test_a_function_that_leaks_for_many_callers_is_one_finding(function):
    (finding,) = grouped(*(stack_of(function, f"caller{index}", *LOOP) for index in range(50)), context=[])
    assert [frame.function for frame in finding.frames] == [function]


def test_two_leaks_in_one_function_are_one_finding_even_in_a_small_program():
    assert len(grouped(stack_of("query+1", *LOOP), stack_of("query+2", *LOOP), context=[])) == 1


def test_recursion_is_one_finding():
    assert (
        len(grouped(*(stack_of("walk", *["walk+1"] * depth, *LOOP) for depth in range(30)), context=[])) == 1
    )


def test_one_line_of_python_is_one_finding():
    def called_from(line, *functions):
        stack = stack_of(*functions, "cfunction_call")
        python = Frame("poll", None, None, "watch.py", line, "python")
        return stack._replace(frames=(*stack.frames, python, *stack_of("Py_RunMain").frames))

    found = grouped(called_from(7, "parse"), called_from(7, "init"), called_from(9, "locate"), context=[])
    assert members(found) == [[0, 1], [2]]


def test_stacks_without_frames_are_findings_of_their_own():
    assert members(grouped(stack_of(), stack_of())) == [[0], [1]]


def test_a_stack_joined_from_afar_does_not_rename_a_finding_after_the_event_loop():
    deep = [f"layer{index}" for index in range(9)]
    most = [stack_of(f"copy{index}", "remember", *deep, *LOOP) for index in range(12)]
    (finding,) = grouped(*most, stack_of("copy3", "elsewhere", *LOOP))
    assert finding.frames[0].function == "remember"


def test_a_finding_keeps_its_name_as_it_gains_sites_but_not_when_it_falls_apart():
    def name(*functions):
        rates = {"copy": 100, "parse": 1}
        sites = [
            Site(
                ord(each[0]),
                stack_of(each, "request", *LOOP),
                9,
                9,
                verdict="lost",
                bytes_per_second=rates.get(each, 100),
            )
            for each in functions
        ]
        return names.keep([finding_of(sites)])[0].frames[0].function

    names = Names()
    assert [name("copy"), name("copy", "parse")] == ["copy", "copy"]
    assert [name("copy", "make", "load"), name("copy", "make"), name("copy")] == [
        "request",
        "request",
        "copy",
    ]


def python_site(number, function, line, rate, *, reused=False, direct=0, indirect=0, shape=("dict", 64)):
    calls = [(function, line), ("serve", 10 + (function == "parse")), ("<module>", 1)]
    frames = tuple(Frame(name, None, None, "service.py", at, "python") for name, at in calls)
    found = Reachability(direct, indirect, 9, 0, lost_groups=((*shape, 9),), is_reused=reused)
    stack = Stack("object", "pymalloc", frames, True)
    return Site(number, stack, 1000, 10, verdict="lost", bytes_per_second=rate, reachability=found)


def test_a_line_that_may_only_fill_a_free_list_names_no_finding_that_has_another():
    bystander = python_site(0, "parse", 5, 900, reused=True)
    finding = finding_of([bystander, python_site(1, "store", 20, 50), python_site(2, "store", 21, 50)])
    assert (finding.frames[0].function, finding.sites[-1], finding.note) == ("store", bystander, None)
    assert finding_of([bystander]).note == MAY_BE_A_BYSTANDER


def test_reused_objects_are_believed_on_a_line_that_also_makes_fresh_ones():
    sites = python_site(0, "store", 20, 900, reused=True), python_site(1, "store", 20, 50)
    assert finding_of(sites).sites == sites


def test_a_lost_object_and_its_contents_are_one_bug_and_two_leaks_are_two():
    holder = python_site(0, "parse", 5, 100, reused=True, direct=500)
    contents = python_site(1, "store", 20, 100, indirect=500, shape=("str", 80))
    assert with_their_contents([[holder], [contents]]) == [[holder, contents]]
    other = python_site(2, "encode", 30, 100, direct=500, shape=("bytes", 48))
    assert with_their_contents([[holder], [other]]) == [[holder], [other]]
    assert with_their_contents([[holder], [other], [contents]]) == [[holder, contents], [other]]
    alike = python_site(3, "decode", 40, 100, direct=500)
    assert with_their_contents([[holder], [alike]]) == [[alike, holder]]
