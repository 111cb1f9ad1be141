/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reports what the target's system calls do to its descriptors and mappings. Ranges split and merge,
 * so Python keeps their ledger. The tracepoint fires for every process on the host. */
#pragma once

#include "ledger.h"

#define RECENT_BITS 12          /* what churns is released before 4,096 other ranges have come */
#define CHANGES_BYTES (2 << 20) /* tens of thousands of changes, between two of Python's looks */
#define DEATHS_A_HALVING 128    /* a place is sampled half as often for each so many releases, until Python next steers */
#define BUCKET_FRAMES 4         /* enough to get out of the C library's wrappers */
#define MOST_MESSAGES 64        /* of one recvmmsg that are searched for descriptors */
#define MOST_CONTROL_MESSAGES 8 /* of one message; there are only a few kinds */
#define MOST_RIGHTS 253         /* descriptors in one message: the kernel's SCM_MAX_FD */
#define COUNT_SHIFT 48          /* above any user address */
#define STRETCH_CALLS 256 /* enough that reading the clock for each stretch costs nothing */
#define NOTICEABLE_PART 25 /* one part in so many, or 4% */
#define PAGES(size) (((size) + PAGE - 1) / PAGE * PAGE)
enum { EBADF = 9, F_DUPFD = 0, F_DUPFD_CLOEXEC = 1030, CLOSE_RANGE_CLOEXEC = 4, CLONE_PIDFD = 0x1000 };
enum { MAP_FIXED = 0x10, PRIVATE_ANONYMOUS = 0x22, MREMAP_DONTUNMAP = 4, SOL_SOCKET = 1, SCM_RIGHTS = 1 };
enum { MESSAGE_CONTROL = 32, MULTIPLE_MESSAGE_SIZE = 64, CLONE3_PIDFD = 8 };
/* The commands of bpf(2) that give a descriptor. */
#define BPF_OPENERS (1 | 1 << 5 | 1 << 7 | 3 << 13 | 7 << 17 | 1 << 28 | 1 << 30 | 3ull << 32 | 1ull << 36)

MAP(watches, MAP_ARRAY, u32, struct watch, 1, MAPPABLE);
/* A digest of each recent range, plus 1 + its bucket if it was sampled. If not, its release need not be reported. */
MAP(recent, MAP_ARRAY, u32, u64, 1 << RECENT_BITS, 0);
RING(changes, CHANGES_BYTES);

struct stretch {
    u64 calls;
    u64 began;
};
MAP(stretches, MAP_ARRAY_FOR_EACH_CPU, u32, struct stretch, 1, 0);

/* x86-64: the registers that a system call takes, in the order of pt_regs. */
struct arguments {
    u64 fourth, sixth, fifth, result, unused, third, second, first;
};
#define SAVED(registers, name) kernel_word((registers) + __builtin_offsetof(struct pt_regs, name))

/* Apart, so that the word takes no stack from the long chain of calls that unwinds a sample. */
SEPARATE u64 kernel_word(u64 address)
{
    u64 word;
    read_kernel(&word, sizeof word, address);
    return word;
}

INLINE u64 *recent_at(u64 start) { return element(&recent, start * GOLDEN >> (64 - RECENT_BITS)); }

INLINE void report(struct watch *watch, struct change *change)
{
    if (ring_output(&changes, change, sizeof *change, NO_WAKEUP))
        ADD(watch->dropped, 1);
}

/* Reports a release, unless `recent` shows that the range was not sampled. One that it has forgotten is reported. */
SEPARATE int release(u64 start, u64 size, u32 flags)
{
    struct watch *watch = element(&watches, 0);
    u64 *seen = recent_at(start);
    if (!watch || !seen)
        return 0;
    struct change change = {.start = start, .size = size, .flags = flags & CHANGE_MAPPING};
    u64 bucket = *seen - mix(start, size) - 1;
    if (bucket + 1 <= CALL_BUCKETS)
        *seen = 0;
    if (bucket + 1 == 0)
        return 0;
    OPAQUE(bucket);
    if (bucket < CALL_BUCKETS)
        watch->deaths[bucket]++;
    change.at = nanoseconds();
    report(watch, &change);
    return 0;
}

/* The depth of the stack and the first caller outside the C library stand in for the call stack. */
SEPARATE int bucket_of_call(u64 registers)
{
    u64 sp = SAVED(registers, sp);
    struct cursor at = {.pc = SAVED(registers, ip) - 1, .sp = sp, .bp = SAVED(registers, bp)};
    u64 found = find_recipe(0, at.pc), library = found >> 32;
    for (int i = 0; i < BUCKET_FRAMES && step(&at, found, 0) == STACK_OPEN; i++)
        if ((found = find_recipe(0, at.pc)) >> 32 != library)
            break;
    return (mix(at.pc * GOLDEN, sp) >> 32) % CALL_BUCKETS;
}

/* The upper half of `flags` adds to the stack's shape. */
SEPARATE int acquire(u64 registers, u64 start, u64 size, u32 flags)
{
    struct watch *watch = element(&watches, 0);
    u64 *seen = recent_at(start);
    if (!watch || !seen)
        return 0;
    struct change change = {.start = start, .size = size, .flags = flags | CHANGE_ACQUIRES};
    u64 bucket = bucket_of_call(registers);
    OPAQUE(bucket);
    change.bucket = bucket &= CALL_BUCKETS - 1;
    u32 shift = watch->shifts[bucket] + watch->deaths[bucket] / DEATHS_A_HALVING;
    change.shift = shift < MAX_SHIFT ? shift : MAX_SHIFT;
    if (watch->spent_at || !is_picked(change.shift)) {
        if (flags & CHANGE_REPLACES)
            release(start, size, flags);
        *seen = mix(start, size);
        return 0;
    }
    *seen = mix(start, size) + 1 + change.bucket;
    change.at = nanoseconds();
    u32 shape = SHAPE_SYSTEM_CALL | flags >> 16 | SAVED(registers, orig_ax);
    change.stack = identify_stack(SAVED(registers, ip), SAVED(registers, sp), SAVED(registers, bp), shape);
    report(watch, &change);
    if (ring_query(&changes, UNREAD_BYTES) > CHANGES_BYTES / 2) /* keep room for the releases */
        watch->spent_at = change.at;
    ADD(watch->samples, 1);
    ADD(watch->sample_nanoseconds, nanoseconds() - change.at);
    return 0;
}

/* An int that the kernel has just written into the target's memory; -1 if it has gone since. */
SEPARATE s64 written_descriptor(u64 array, u64 index)
{
    u32 descriptor;
    return read_user(&descriptor, sizeof descriptor, array + index * sizeof descriptor) ? -1 : (s64)descriptor;
}

SEPARATE int acquire_written(u64 registers, u64 array, u64 count)
{
#pragma nounroll
    for (u64 i = 0; i < MOST_RIGHTS && i < count; i++) {
        s64 descriptor = written_descriptor(array, i);
        if (descriptor >= 0)
            acquire(registers, descriptor, 1, 0);
    }
    return 0;
}

/* The kernel's cmsghdr. */
struct control_head {
    u64 size;
    u32 level, type;
};

/* Stays at a control message that carries descriptors, and else goes to the next. 0 if there is none. */
SEPARATE u64 seek_rights(u64 at, u64 end)
{
    struct control_head head;
    if (at + sizeof head > end || read_user(&head, sizeof head, at) || head.size < sizeof head)
        return 0;
    return head.level == SOL_SOCKET && head.type == SCM_RIGHTS ? at : at + ((head.size + 7) & ~7ull);
}

/* The number of descriptors that came with a message, and below that their address. */
SEPARATE u64 find_rights(u64 message)
{
    struct range control;
    if (read_user(&control, sizeof control, message + MESSAGE_CONTROL))
        return 0;
    u64 at = 0, next = control.start;
#pragma nounroll
    for (int i = 0; i < MOST_CONTROL_MESSAGES && next && next != at; i++)
        next = seek_rights(at = next, control.start + control.size);
    if (!next || next != at)
        return 0;
    u64 count = (user_word(at) - sizeof(struct control_head)) / sizeof(u32);
    return count << COUNT_SHIFT | (at + sizeof(struct control_head));
}

INLINE void acquire_rights(u64 registers, u64 message)
{
    u64 rights = find_rights(message);
    acquire_written(registers, rights & ((1ull << COUNT_SHIFT) - 1), rights >> COUNT_SHIFT);
}

INLINE u32 flags_of_mapping(const struct arguments *call)
{
    u64 size = call->second;
    /* pymalloc's arenas have the first size up to Python 3.9, and the second since. */
    int like_an_arena = call->fourth == PRIVATE_ANONYMOUS && (size == 256 << 10 || size == 1 << 20);
    return CHANGE_MAPPING | (call->fourth & MAP_FIXED ? CHANGE_REPLACES : 0) |
           (like_an_arena ? SHAPE_LIKE_AN_ARENA << 16 : 0);
}

INLINE void apply(enum effect effect, u64 registers, const struct arguments *call, u64 result)
{
    u32 first = call->first, second = call->second;
    switch (effect) {
    case EFFECT_OPEN:
        acquire(registers, result, 1, 0);
        break;
    case EFFECT_SIGNALFD:
        if ((s32)first == -1)
            acquire(registers, result, 1, 0);
        break;
    case EFFECT_FCNTL:
        if (second == F_DUPFD || second == F_DUPFD_CLOEXEC)
            acquire(registers, result, 1, 0);
        break;
    case EFFECT_BPF:
        if (first < 64 && BPF_OPENERS >> first & 1)
            acquire(registers, result, 1, 0);
        break;
    case EFFECT_DUP2:
        if (first != second)
            acquire(registers, result, 1, CHANGE_REPLACES);
        break;
    case EFFECT_PIPE:
        acquire_written(registers, call->first, 2);
        break;
    case EFFECT_SOCKETPAIR:
        acquire_written(registers, call->fourth, 2);
        break;
    case EFFECT_RECVMSG:
        acquire_rights(registers, call->second);
        break;
    case EFFECT_RECVMMSG:
#pragma nounroll
        for (u64 i = 0; i < MOST_MESSAGES && i < result; i++)
            acquire_rights(registers, call->second + i * MULTIPLE_MESSAGE_SIZE);
        break;
    case EFFECT_CLONE: /* a new thread comes through here too, with the result 0 */
        if (result && first & CLONE_PIDFD)
            acquire_written(registers, call->third, 1);
        break;
    case EFFECT_CLONE3:
        if (result && user_word(call->first) & CLONE_PIDFD)
            acquire_written(registers, user_word(call->first + CLONE3_PIDFD), 1);
        break;
    case EFFECT_CLOSE:
        release(first, 1, 0);
        break;
    case EFFECT_CLOSE_RANGE:
        if (!(call->third & CLOSE_RANGE_CLOEXEC))
            release(first, (u64)second - first + 1, 0);
        break;
    case EFFECT_MMAP:
        acquire(registers, result, PAGES(call->second), flags_of_mapping(call));
        break;
    case EFFECT_MUNMAP:
        release(call->first, PAGES(call->second), CHANGE_MAPPING);
        break;
    case EFFECT_MREMAP:
        if (!(call->fourth & MREMAP_DONTUNMAP))
            release(call->first, PAGES(call->second), CHANGE_MAPPING);
        acquire(registers, result, PAGES(call->third), CHANGE_MAPPING | CHANGE_REPLACES);
        break;
    default:
        break;
    }
}

/* The guard sees this, and takes the tracepoint away. */
INLINE void run_out(struct watch *watch, struct tallies *tally, u64 at)
{
    if (!watch->spent_at)
        watch->spent_at = at;
    tally->system_calls.limit = 0;
    ADD(tally->system_calls.hits, 1); /* past the limit, even if the target has made no call */
}

/* Every other process on the host pays for the tracepoint too. That matters only where calls follow each other so
 * closely that it adds a noticeable share. So each CPU times its calls in stretches, and the dense ones are billed. */
INLINE void note_call_of_another(void)
{
    struct stretch *stretch = element(&stretches, 0);
    if (!stretch || ++stretch->calls % STRETCH_CALLS)
        return;
    struct tallies *tally = element(&tallies, 0);
    struct watch *watch = element(&watches, 0);
    u64 began = stretch->began, ended = stretch->began = nanoseconds();
    if (!tally || !watch)
        return;
    u64 cost = STRETCH_CALLS * watch->other_call_nanoseconds;
    if (ended - began < cost * NOTICEABLE_PART)
        ADD(watch->others.hits, cost);
    if (ended > watch->deadline)
        run_out(watch, tally, watch->deadline);
    else if (watch->others.hits > watch->others.limit)
        run_out(watch, tally, ended);
}

SECTION("raw_tracepoint/sys_exit") int system_call_ended(u64 *context)
{
    struct settings *now = element(&settings, 0);
    if (!now || !is_target(now)) {
        note_call_of_another();
        return 0;
    }
    struct tallies *tally = element(&tallies, 0);
    struct watch *watch = element(&watches, 0);
    if (!tally || !watch)
        return 0;
    u64 registers = context[0], number = SAVED(registers, orig_ax), spent = watch->call_nanoseconds;
    s64 result = context[1];
    OPAQUE(number);
    enum effect effect = number < SYSTEM_CALLS ? watch->effects[number] : EFFECT_NONE;
    if (!watch->first_call_at)
        watch->first_call_at = nanoseconds();
    if (effect == EFFECT_EXEC && !result)
        now->pid = 0; /* it is another program from here on */
    /* A close that fails has closed all the same. */
    if (effect && (result >= 0 || (effect == EFFECT_CLOSE && result != -EBADF))) {
        u64 began = watch->last_change_at = nanoseconds();
        if (began > watch->deadline)
            run_out(watch, tally, watch->deadline);
        struct arguments call;
        read_kernel(&call, sizeof call, registers + __builtin_offsetof(struct pt_regs, r10));
        apply(effect, registers, &call, result);
        spent += nanoseconds() - began;
    }
    ADD(tally->system_calls.hits, spent);
    if (tally->system_calls.hits > tally->system_calls.limit && !watch->spent_at)
        watch->spent_at = nanoseconds();
    return 0;
}
