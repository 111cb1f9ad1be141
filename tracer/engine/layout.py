"""Mirrors bpf/shared.h, name for name. A test compares the two."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracer.target import cpython

GATE_CODE_BYTES = GATE_STATE_OFFSET = 0x4000
GATE_TABLES_OFFSET = GATE_STATE_OFFSET + 0x1000
BUCKETS = (1 << 15) + (1 << 9)
SET_LINES = 1 << 15
SET_WAYS = 16
MAX_SHIFT = 26
FILTER_BITS = 21
INNER_RANGES = 32
SCOUT_BITS = 9
WISH_REPLAN, WISH_HOLDER, WISH_FAVOURED = 0x20, 0x40, 0x80
WISH_SCOUT_SHIFT_AT = 8
OBJECT_ALLOCATORS, WINDOW_OPENING = 4, 0xFF
NO_BUCKET = 0xFFFF
MAX_MODULES = 2048
MODULE_UNLOADABLE = 0x8000
FINGERPRINTED_BYTES = 1024
MAX_FRAMES = 256
CROWDING_STEPS = 13
FRAME_MODULE_SHIFT = 48
TRAP_TIMES = 32
VARIANCE_SHIFT = 24
NO_OFFSET = cpython.NO_OFFSET
SYSTEM_CALLS = 512
CALL_BUCKETS = 1024
SHAPE_SYSTEM_CALL = 0x8000
SHAPE_LIKE_AN_ARENA = 0x4000
CHANGE_MAPPING, CHANGE_ACQUIRES, CHANGE_REPLACES = 1, 2, 4

GATE_OFF, GATE_WATCHFUL, GATE_ON = 0, 2, 0x7F4A7C15
STACK_COMPLETE, STACK_TOO_DEEP, STACK_NO_RULE, STACK_UNREADABLE = range(4)
RECORD_WHOLE, RECORD_NATIVE, RECORD_PYTHON = range(3)
CODE_NAME, CODE_FILE, CODE_LINES = range(3)
HOLD_NONE, HOLD_EXEC, HOLD_LOADER, HOLD_EXIT = range(4)
CHECK_RING_BYTES = 16 << 20
TAP_SIGNAL = 23
TAP_MULTIPLIER = 0x9E3779B97F4A7C15
TAP_ALLOCATED, TAP_RELEASED, TAP_PAUSE, TAP_LOADER, TAP_EXIT = range(5)
SHAPES = ("MALLOC", "CALLOC", "MEMALIGN", "POSIX_MEMALIGN", "REALLOC", "REALLOCARRAY", "OBJECT")
EFFECTS = (
    *("NONE", "OPEN", "SIGNALFD", "FCNTL", "BPF", "DUP2", "PIPE", "SOCKETPAIR", "RECVMSG", "RECVMMSG"),
    *("CLONE", "CLONE3", "CLOSE", "CLOSE_RANGE", "MMAP", "MUNMAP", "MREMAP", "EXEC"),
)


def _struct(**fields: Any) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


def offset_of(struct: np.dtype[np.void], field: str) -> int:
    assert struct.fields
    return int(struct.fields[field][1])


COUNTER = _struct(calls="u4", due="u4")
PLAN = _struct(
    pick="u4",
    run_end="u4",
    recorded="u4",
    shift="u1",
    size_class="u1",
    epoch="u1",
    burst="u1",
    scouts="u4",
    scouts_survived="u4",
    scout_tag="u4",
    scout_low="u2",
    scout_epoch="u1",
    unused="u1",
)
GATE_CONTROL = _struct(mode="u4", token="u4", epoch="u4", credit="i4", debt_step="u4", unused="u4")
OBJECT_WINDOW = _struct(calls="u4", until="u4", shift="u4")
RANGE = _struct(start="u8", size="u8")
SPLIT_RANGES = 4
SPLIT_ORDER = _struct(calls_left="i8", size_classes="u8", code=(RANGE, SPLIT_RANGES))
TRIM_BEGUN, TRIM_DONE = 1, 2
TRIM_ORDER = _struct(ordered="u4", progress="u4", expires="u8", nanoseconds="u8")
GATE_STATE = _struct(
    control=GATE_CONTROL,
    unused=("u8", 5),
    random="u8",
    visits="u8",
    file_opener="u8",
    set_overflows="u8",
    window=OBJECT_WINDOW,
    unused_too=("u8", 2),
    moving_from="u8",
    last_resized="u8",
    split=SPLIT_ORDER,
    trim=TRIM_ORDER,
)
GATE_TABLES = _struct(
    counters=(COUNTER, BUCKETS),
    plans=(PLAN, BUCKETS),
    wishes=("u2", BUCKETS),
    filter=("u4", (1 << FILTER_BITS) // 32),
    set=("u4", (SET_LINES, SET_WAYS)),
)
GATE_CONFIG = _struct(
    memalign="u8",
    c_library=RANGE,
    inner=(RANGE, INNER_RANGES),
    malloc_trim="u8",
    clock_gettime="u8",
    errno_location="u8",
)
OBJECT_CONFIG = _struct(
    current_thread="u8",
    real=("u8", 3),
    allocators=("u8", OBJECT_ALLOCATORS),
    **dict.fromkeys(("frame", "current_frame", "code", "instruction"), "u1"),
)

MODULE = _struct(
    start="u8",
    end="u8",
    bias="u8",
    first_row="u4",
    rows="u4",
    id="u4",
    unused="u4",
    head="u8",
    fingerprint="u8",
)
NEW_LIBRARY = _struct(bias="u8", fingerprint="u8")
PYTHON = _struct(
    runtime="u8",
    code_type="u8",
    module=RANGE,
    **dict.fromkeys(("version", "first_interpreter", "next_interpreter"), "u4"),
    **dict.fromkeys(("first_thread", "thread_id"), "u4"),
    **dict.fromkeys(("next_thread", "pthread", "frame", "current_frame"), "u1"),
    **dict.fromkeys(("caller", "code", "instruction", "entry"), "u1"),
    **dict.fromkeys(("name", "file", "lines", "first_line", "first_traceable", "bytecode"), "u1"),
    **dict.fromkeys(("ascii_text", "wide_text"), "u1"),
)
PYTHON_FRAME = _struct(code="u8", instruction="u4", is_entry="u4")
CODE_RECORD = _struct(code="u8", first_line="u4", size="u4", part="u4", width="u4")
ALLOWANCE = _struct(hits="u8", limit="u8")
WATCH = _struct(
    effects=("u1", SYSTEM_CALLS),
    shifts=("u1", CALL_BUCKETS),
    deaths=("u4", CALL_BUCKETS),
    call_nanoseconds="u8",
    other_call_nanoseconds="u8",
    others=ALLOWANCE,
    first_call_at="u8",
    deadline="u8",
    spent_at="u8",
    last_change_at="u8",
    sample_nanoseconds="u8",
    samples="u8",
    dropped="u8",
)
CHANGE = _struct(stack="u8", start="u8", size="u8", at="u8", bucket="u4", shift="u2", flags="u2")
SETTINGS = _struct(
    smallest="u8",
    largest="u8",
    token="u4",
    block_capacity="u4",
    generation="u4",
    first_module=("u4", 2),
    module_count=("u4", 2),
    pid="u4",
    namespace_device="u8",
    namespace_inode="u8",
    later_links="u8",
    python=PYTHON,
    allocator=(RANGE, INNER_RANGES),
    gate=RANGE,
)
TALLIES = _struct(
    recording=ALLOWANCE,
    audit=ALLOWANCE,
    system_calls=ALLOWANCE,
    probe_nanoseconds="u8",
    last_return="u8",
    live_samples="u8",
    blocks_dropped="u8",
    stacks_dropped="u8",
    calls_dropped="u8",
    missed_frees="u8",
    bypassed="u8",
    bypasser="u8",
    ticks="u8",
    ticks_in_gate="u8",
    trap_nanoseconds=("u4", TRAP_TIMES),
    surviving_samples=("u4", BUCKETS),
    surviving_blocks=("u8", BUCKETS),
    sampled_calls=("u4", BUCKETS),
)
BLOCK = _struct(stack="u8", size="u8", born="u8", shift="u4", bucket="u4")
FLOW = _struct(blocks="u8", bytes="u8", variance_small="u8", variance_large="u8")
STACK_TOTALS = _struct(added=FLOW, removed=FLOW, born="u8", live_samples="u4", missed_frees="u4", bucket="u8")
STACK_RECORD = _struct(
    key="u8", depth="u2", end="u2", shape="u2", part="u2", new_library=NEW_LIBRARY, frames=("u8", MAX_FRAMES)
)
TAP_CONFIG = _struct(token="u8", unsampled="u8", exit="u8")
REPORT = _struct(address="u8", size="u8", stack="u8", process="u4", what="u4")
HOLD = _struct(namespace_device="u8", namespace_inode="u8", pid="u4", wanted="u4", reason="u4", unused="u4")
