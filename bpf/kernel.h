/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The little of the kernel's interface that the programs use, so that building needs no headers.
 * All of it is in Linux 5.10, and in the backports of EL 8.10. */
#pragma once

#include "shared.h"

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
/* The verifier checks a global function once, apart from its callers. It can take only scalars.
 * Within a function, EL8's verifier follows apart any two paths on which it knows different things about a number.
 * So the body of a loop that branches belongs in such a function: of its result, nothing is known.
 * That also keeps the loop far below 128 bytes of machine code, a size at which the JIT of older kernels can fail.
 * A chain of calls may be 8 deep and have 512 bytes of stack; older kernels round each function's up to 32. */
#define SEPARATE __attribute__((noinline))
/* Stops the compiler from moving a bounds check to where the verifier cannot follow it. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))
#define PROBE(name) SECTION("kprobe/" #name) int name(struct pt_regs *registers) /* or a uprobe */
#define ADD(place, amount) __sync_fetch_and_add(&(place), amount)

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_ARRAY_FOR_EACH_CPU = 6, MAP_LRU_HASH = 9, MAP_RING = 27 };
enum { MAPPABLE = 1 << 10 };
enum { INSERT_OR_REPLACE, INSERT_ONLY };
enum { UNREAD_BYTES = 0, NO_WAKEUP = 1, USER_STACK = 1 << 8, EEXIST = 17 };

#define MAP(name, kind, key_type, value_type, entries, flags) \
    struct { \
        int (*type)[kind]; \
        int (*key_size)[sizeof(key_type)]; \
        int (*value_size)[sizeof(value_type)]; \
        int (*max_entries)[entries]; \
        int (*map_flags)[flags]; \
    } name SECTION(".maps")

#define RING(name, bytes) \
    struct { \
        int (*type)[MAP_RING]; \
        int (*max_entries)[bytes]; \
    } name SECTION(".maps")

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static int (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static int (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const nanoseconds)(void) = (void *)5;
static u32 (*const random_word)(void) = (void *)7;
static u64 (*const process_and_thread)(void) = (void *)14;
static long (*const call_chain)(void *context, void *to, u32 size, u64 flags) = (void *)67;
static long (*const send_signal)(u32 signal) = (void *)109;
static long (*const read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const read_kernel)(void *to, u32 size, u64 from) = (void *)113;
static long (*const signal_thread)(u32 signal) = (void *)117;
static long (*const ids_in_namespace)(u64 device, u64 inode, u32 thread_and_process[2], u32 size) = (void *)120;
static long (*const ring_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *data, u64 flags) = (void *)132;
static void (*const ring_discard)(void *data, u64 flags) = (void *)133;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;

INLINE void *element(void *array, u32 index) { return map_lookup(array, &index); }

/* Zero if it cannot be read. */
INLINE u64 user_word(u64 address)
{
    u64 word;
    read_user(&word, sizeof word, address);
    return word;
}

/* x86-64 */
struct pt_regs {
    u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs, flags, sp, ss;
};
#define ARGUMENT_1(registers) ((registers)->di)
#define ARGUMENT_2(registers) ((registers)->si)
#define ARGUMENT_3(registers) ((registers)->dx)
#define ARGUMENT_4(registers) ((registers)->cx)
#define ARGUMENT_5(registers) ((registers)->r8)
#define RESULT(registers) ((registers)->ax)
/* Where a signal frame keeps them, from the stack pointer at the return from the handler. */
enum { SIGNAL_BP = 120, SIGNAL_SP = 160, SIGNAL_IP = 168 };
