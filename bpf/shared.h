/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Every layout that the recorder, the gate and the helpers share with Python.
 * tracer/engine/layout.py mirrors it, and a test compares the two. */
#pragma once

/* ---- The gate's address range ----
 * First its code; then one private page of state, which a fork wipes; then, only during a trace, the tables. Those
 * are memory that leaktop shares with the target, and pays for. */

#define GATE_BYTES 0x400000
#define GATE_CODE_BYTES 0x4000
#define GATE_STATE_OFFSET GATE_CODE_BYTES
#define GATE_TABLES_OFFSET (GATE_STATE_OFFSET + 0x1000)

#ifndef __ASSEMBLER__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;

#define BUCKET_BITS 15
#define LARGE_BUCKET_BITS 9 /* large blocks have their own, so that small churn cannot thin them */
#define BUCKETS ((1 << BUCKET_BITS) + (1 << LARGE_BUCKET_BITS))
#define SET_LINE_BITS 15
#define SET_LINES (1 << SET_LINE_BITS)
#define SET_WAYS 16
#define FILTER_BITS 21 /* log2 of them */
#define MAX_SHIFT 26
#define INNER_RANGES 32
#define SCOUT_BITS 9 /* log2 of the most scouts in a run */
#define WISH_SHIFT 0x1f
#define WISH_REPLAN 0x20   /* cut the present run short */
#define WISH_HOLDER 0x40   /* some of the bucket's blocks live */
#define WISH_FAVOURED 0x80 /* the bucket is thinned last when credit runs out */
#define WISH_SCOUT_SHIFT_AT 8 /* the upper byte is log2 of the mean gap between scouts */
#define NO_BUCKET 0xffff

enum gate_mode {
    GATE_OFF,
    GATE_WATCHFUL = 2, /* also looks at unsampled results, to notice blocks that were freed behind its back */
    GATE_ON = 0x7f4a7c15, /* the only odd one; with the token, it is the multiplier of the buckets' hash */
};

struct counter {
    u32 calls;
    u32 due; /* the call that must take the slow path */
};

/* A bucket's calls are cut into runs of 2^shift, and one call of each run is picked at random. */
struct plan {
    u32 pick;
    u32 run_end;
    u32 recorded; /* samples passed to the recorder, ever */
    u8 shift;
    u8 size_class;
    u8 epoch;
    u8 burst; /* runs at this shift, in this epoch */
    u32 scouts;
    u32 scouts_survived;
    u32 scout_tag;
    u16 scout_low;
    u8 scout_epoch;
    u8 unused;
};

struct gate_control {
    u32 mode;
    u32 token;  /* tells this run's probes from those of a run on a forked relative */
    u32 epoch;  /* changes whenever leaktop renews the credit */
    s32 credit; /* samples left; past zero they are thinned ever harder */
    u32 debt_step; /* by half, after each this many more */
    u32 unused;
};

/* Python's small objects are sampled only during windows. */
#define WINDOW_OPENING 0xff /* as a shift: the gate is to stay in the table, but not yet to sample */
struct object_window {
    u32 calls;
    u32 until; /* the call at which it closes */
    u32 shift; /* log2 of the time that it stands for, against its own length */
};

struct range {
    u64 start;
    u64 size;
};

/* See native/gate/split.h. */
#define SPLIT_RANGES 4
struct split_order {
    s64 calls_left;
    u64 size_classes; /* a bit for each */
    struct range code[SPLIT_RANGES];
};

/* See native/gate/trim.h. */
enum { TRIM_BEGUN = 1, TRIM_DONE };
struct trim_order {
    u32 ordered; /* the thread that takes the order clears this */
    u32 progress;
    u64 expires; /* in nanoseconds of real time, which no namespace shifts */
    u64 nanoseconds; /* that the trim took */
};

struct gate_state {
    struct gate_control control;
    u64 unused[5];
    u64 random;
    u64 visits;      /* to the slow path */
    u64 file_opener; /* who last called fopen or fdopen */
    u64 set_overflows;
    struct object_window window;
    u64 unused_too[2];
    /* Every realloc reads the first, so these keep away from the words that all threads write. */
    u64 moving_from;  /* the stack pointer of a thread that is moving a Python object into malloc's heap */
    u64 last_resized; /* the block that it last passed to realloc */
    struct split_order split;
    struct trim_order trim;
};

/* The gate may touch these only after it has seen that its mode is not GATE_OFF, with no call of the allocator in
 * between. In a forked child they are the parent's, and after a detach they are unmapped. */
struct gate_tables {
    struct counter counters[BUCKETS];
    struct plan plans[BUCKETS];
    u16 wishes[BUCKETS]; /* leaktop's choice of shift, and WISH_ flags */
    u32 filter[(1 << FILTER_BITS) / 32];
    u32 set[SET_LINES][SET_WAYS];
};

/* Lives among the gate's code: read-only to the target, and kept across a fork. */
struct gate_config {
    u64 memalign;
    struct range c_library;
    struct range inner[INNER_RANGES]; /* the allocator's own code, whose calls are nested ones */
    u64 malloc_trim, clock_gettime, errno_location; /* zero unless the allocator is glibc's */
};

/* Likewise. All but the list of allocators is written only once. */
#define OBJECT_ALLOCATORS 4
struct object_config {
    u64 current_thread; /* the interpreter's function that gives the calling thread's state */
    u64 real[3];        /* pymalloc's malloc, calloc and realloc */
    u64 allocators[OBJECT_ALLOCATORS]; /* where hooks may stand: the table's two entries, and tracemalloc's copies */
    u8 frame, current_frame, code, instruction; /* as in struct python */
};

/* Why the gate reports a free. */
enum release {
    RELEASE_FREE,
    RELEASE_RESIZE, /* keep the block aside: the realloc may yet fail */
    RELEASE_UNDO,   /* it did */
    RELEASE_STALE,  /* the address was handed out again */
    RELEASE_ECHO,   /* nothing: it directly follows another probe, so that the trap can be timed */
};

/* ---- Unwind tables ---- */

enum rule {
    RULE_NONE,
    RULE_SP,        /* CFA = rsp + cfa_offset */
    RULE_BP,        /* CFA = rbp + cfa_offset */
    RULE_REALIGNED, /* CFA = *(rbp + cfa_offset), and rbp is saved at *rbp */
    RULE_PLT,
    RULE_SIGNAL,
    RULE_END, /* the thread's first frame */
};

/* Holds from its address up to the next row's. */
struct row {
    u32 address;
    u32 recipe;
};

/* A recipe holds the CFA's offset, how far below the CFA rbp is saved (both in words), and the rule. */
#define RECIPE(rule, bp_slot, cfa_words) ((u32)(cfa_words) << 11 | (bp_slot) << 3 | (rule))
#define RECIPE_RULE(recipe) ((recipe) & 7)
#define RECIPE_BP_SLOT(recipe) ((recipe) >> 3 & 255)
#define RECIPE_CFA_OFFSET(recipe) ((s64)((s32)(recipe) >> 11) * 8)
#define BP_UNCHANGED 0
#define BP_LOST 255

#define MAX_MODULES 2048
#define MODULE_UNLOADABLE 0x8000 /* in its id */
#define FINGERPRINTED_BYTES 1024 /* linkers put the build id right after the headers, which end sooner */

struct module {
    u64 start;
    u64 end;
    u64 bias;
    u32 first_row;
    u32 rows;
    u32 id;
    u32 unused;
    u64 head; /* where its first bytes are mapped, if it can be unloaded */
    u64 fingerprint;
};

/* A library that the table of modules does not have yet. Both are 0 for code outside every library. */
struct new_library {
    u64 bias;
    u64 fingerprint;
};

/* ---- CPython ---- */

#define MAX_PYTHON_FRAMES 128
#define LONGEST_PYTHON_TEXT 65536
#define NO_OFFSET 255

/* Where an interpreter keeps things. All but the first four are offsets of fields. */
struct python {
    u64 runtime; /* the address of _PyRuntime; 0 without an interpreter */
    u64 code_type;
    struct range module;
    u32 version; /* the minor one */
    u32 first_interpreter;
    u32 next_interpreter;
    u32 first_thread;
    u32 thread_id; /* in the C library's record of a thread */
    u8 next_thread;
    u8 pthread;
    u8 frame;
    u8 current_frame; /* in the record that `frame` points to, if it is not the frame itself */
    u8 caller;
    u8 code;
    u8 instruction;
    u8 entry;
    u8 name;
    u8 file;
    u8 lines;
    u8 first_line;
    u8 first_traceable;
    u8 bytecode;
    u8 ascii_text;
    u8 wide_text;
};

struct python_frame {
    u64 code; /* a digest of its name, file and lines; 0 for a frame that is not shown */
    u32 instruction; /* bytes into the bytecode */
    u32 is_entry; /* the outermost frame of one call of the evaluation loop */
};

enum code_part { CODE_NAME, CODE_FILE, CODE_LINES };

/* Sent once for each part of a code object, while it is running and so cannot be freed. The text follows. */
struct code_record {
    u64 code;
    u32 first_line;
    u32 size;
    u32 part;
    u32 width; /* bytes a character */
};

/* leaktop-guard takes a set of probes away when the hits pass the limit. */
struct allowance {
    u64 hits;
    u64 limit;
};

/* ---- Descriptors and mappings ---- */

#define SYSTEM_CALLS 512
#define CALL_BUCKETS 1024
#define SHAPE_SYSTEM_CALL 0x8000 /* plus the call's number */
#define SHAPE_LIKE_AN_ARENA 0x4000 /* a mapping such as CPython makes for itself */

/* What a system call does to the descriptors or the mappings, if it succeeds. */
enum effect {
    EFFECT_NONE,
    EFFECT_OPEN, /* its result is a new descriptor */
    EFFECT_SIGNALFD,
    EFFECT_FCNTL,
    EFFECT_BPF,
    EFFECT_DUP2,
    EFFECT_PIPE,
    EFFECT_SOCKETPAIR,
    EFFECT_RECVMSG,
    EFFECT_RECVMMSG,
    EFFECT_CLONE,
    EFFECT_CLONE3,
    EFFECT_CLOSE,
    EFFECT_CLOSE_RANGE,
    EFFECT_MMAP,
    EFFECT_MUNMAP,
    EFFECT_MREMAP,
    EFFECT_EXEC,
};

struct watch {
    u8 effects[SYSTEM_CALLS];
    u8 shifts[CALL_BUCKETS]; /* leaktop thins the places whose descriptors and mappings do not last */
    u32 deaths[CALL_BUCKETS]; /* samples released since it last did; they thin a place until it does again */
    u64 call_nanoseconds; /* what any system call of the target pays for the tracepoint */
    u64 other_call_nanoseconds; /* and one of another process */
    struct allowance others; /* what those have paid where it was noticeable, in nanoseconds */
    u64 first_call_at;
    u64 deadline;
    u64 spent_at; /* when that or the allowance ran out; from then on, only releases are reported */
    u64 last_change_at;
    u64 sample_nanoseconds;
    u64 samples;
    u64 dropped;
};

#define CHANGE_MAPPING 1 /* else descriptors, whose numbers stand for addresses */
#define CHANGE_ACQUIRES 2
#define CHANGE_REPLACES 4 /* it may take the place of what is there */

struct change {
    u64 stack;
    u64 start;
    u64 size;
    u64 at; /* nanoseconds of CLOCK_MONOTONIC */
    u32 bucket;
    u16 shift;
    u16 flags;
};

/* ---- The recorder ---- */

#define MAX_FRAMES 256
#define CROWDING_STEPS 13
#define FRAME_MODULE_SHIFT 48 /* a frame is its module's id, then an address inside the call */
#define FRAME_ADDRESS(frame) ((frame) & ((1ull << FRAME_MODULE_SHIFT) - 1))

struct settings {
    u64 smallest;
    u64 largest;
    u32 token;
    u32 block_capacity;
    u32 generation; /* its lowest bit selects the half of the module table in use */
    u32 first_module[2];
    u32 module_count[2];
    u32 pid; /* the target's, in its own pid namespace */
    u64 namespace_device;
    u64 namespace_inode;
    u64 later_links; /* where the loader's list goes on to the libraries that can be unloaded; or 0 */
    struct python python;
    struct range allocator[INNER_RANGES]; /* callers that bypass nothing; for the audit */
    struct range gate; /* its code, past the probed instructions */
};

#define TRAP_TIMES 32

struct tallies {
    struct allowance recording;
    struct allowance audit;
    struct allowance system_calls; /* in nanoseconds */
    u64 probe_nanoseconds; /* spent in the recorder */
    u64 last_return;
    u64 live_samples;
    u64 blocks_dropped;
    u64 stacks_dropped;
    u64 calls_dropped;
    u64 missed_frees;
    u64 bypassed; /* calls that the audit saw pass the gate by */
    u64 bypasser; /* the return address of one */
    u64 ticks; /* timers that interrupted the target */
    u64 ticks_in_gate;
    u32 trap_nanoseconds[TRAP_TIMES];
    u32 surviving_samples[BUCKETS];
    u64 surviving_blocks[BUCKETS]; /* weighted */
    u32 sampled_calls[BUCKETS];    /* that the gate's samples stand for. It wraps around, as the gate's count does. */
};

struct block {
    u64 stack;
    u64 size;
    u64 born; /* milliseconds of CLOCK_MONOTONIC */
    u32 shift;
    u32 bucket;
};

/* Squares of bytes outgrow 64 bits, so large terms are summed apart, in units of 2^VARIANCE_SHIFT. */
#define VARIANCE_SHIFT 24
struct flow {
    u64 blocks;
    u64 bytes;
    u64 variance_small;
    u64 variance_large;
};

struct stack_totals {
    struct flow added;
    struct flow removed;
    u64 born; /* summed over the live blocks, weighted */
    u32 live_samples;
    u32 missed_frees;
    u64 bucket; /* of the latest sample */
};

enum stack_end {
    STACK_COMPLETE,
    STACK_TOO_DEEP,
    STACK_NO_RULE,
    STACK_UNREADABLE,
    STACK_OPEN, /* still being walked */
};

/* How a function takes its arguments. */
enum shape {
    SHAPE_MALLOC,
    SHAPE_CALLOC,
    SHAPE_MEMALIGN,
    SHAPE_POSIX_MEMALIGN,
    SHAPE_REALLOC,
    SHAPE_REALLOCARRAY,
    SHAPE_OBJECT, /* any request to pymalloc */
};

enum record_part {
    RECORD_WHOLE,
    RECORD_NATIVE, /* the Python part follows, under the same key */
    RECORD_PYTHON, /* each two words of `frames` are a python_frame */
};

/* Sent once for each new stack, cut off after its last frame. */
struct stack_record {
    u64 key;
    u16 depth;
    u16 end;
    u16 shape;
    u16 part;
    struct new_library new_library; /* holds the last frame, if that has no module id */
    u64 frames[MAX_FRAMES];
};

/* ---- The tap, in the processes of a check ---- */

#define CHECK_RING_BYTES (16 << 20)
#define TAP_SIGNAL 23 /* SIGURG. It is ignored by default, so one that outlives leaktop does no harm. */
#define TAP_MULTIPLIER 0x9e3779b97f4a7c15ull

enum tap_report {
    TAP_ALLOCATED,
    TAP_RELEASED,
    TAP_PAUSE,  /* the thread is held until the rings have been read */
    TAP_LOADER, /* it is held, as libraries have come or gone */
    TAP_EXIT,   /* it is held, as it is about to end the process */
};

struct tap_config {
    u64 token;     /* the index of the process's settings, and below it the token in those; 0 turns the tap off */
    u64 unsampled; /* an address is reported unless its product with TAP_MULTIPLIER has one of these bits */
    u64 exit;      /* the place in `_exit` that has the jump to the tap */
};

struct report {
    u64 address;
    u64 size;
    u64 stack; /* the key of its stack_record */
    u32 process;
    u32 what;
};

/* ---- Holding a launched command ---- */

struct hold {
    u64 namespace_device; /* leaktop's pid namespace, which `pid` is in */
    u64 namespace_inode;
    u32 pid;
    u32 wanted; /* a bit for each hold_reason */
    u32 reason;
    u32 unused;
};

enum hold_reason { HOLD_NONE, HOLD_EXEC, HOLD_LOADER, HOLD_EXIT };

#endif
