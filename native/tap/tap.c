/* The tap: what the loader binds the allocator's names to, in a process that `run` checks.
 *
 * It reports every call with a write to descriptor -1. That fails at once, and changes nothing; on its way into
 * the kernel bpf/check.bpf.c reads the registers. It is several times cheaper than a uprobe, needs no probe for
 * each process, and even a tight sandbox allows it. Without leaktop, those failing calls are all that it does.
 *
 * It has no state of its own, takes no lock and needs no relocation. leaktop puts a thunk before it for each
 * function, which passes on the addresses of the real functions. */
#include <stdbool.h>

#include "shared.h"

#define EXPORTED __attribute__((visibility("protected")))
#define INLINE static inline __attribute__((always_inline))
#define JUMP __attribute__((musttail)) return
#define FRAME ((u64)__builtin_frame_address(0)) /* the caller's rbp, then the return address */

enum { SYS_WRITE = 1, SYS_SIGPROCMASK = 14, UNBLOCK = 1, SET_MASK = 2 };

/* One call in 2^this lets leaktop hold the thread, should the kernel's buffers be filling. */
#define OFFER_BITS 10

/* One signature for all, so that any function's arguments pass through in their registers. */
typedef u64 function(u64 a, u64 b, u64 c, u64 real, u64 plain);
#define PARAMETERS u64 a, u64 b, u64 c, u64 real, __attribute__((unused)) u64 plain

/* It lies among the code: the process can only read it, and leaktop writes it through /proc. */
EXPORTED __attribute__((section(".text.config"))) const volatile struct tap_config config;

INLINE void system_call(u64 number, u64 a, u64 b, u64 c, u64 d, u64 e, u64 f)
{
    register u64 r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
}

INLINE void send(enum tap_report what, u64 address, u64 size, u64 frame, enum shape shape)
{
    system_call(SYS_WRITE, -1, address, size, config.token, frame, what << 8 | shape);
}

/* BPF holds the thread with a signal, which leaktop intercepts. So that signal must not be blocked. */
static __attribute__((used, noinline)) void offer_to_hold(enum tap_report why)
{
    u64 signal = 1ull << (TAP_SIGNAL - 1), before = 0;
    if (!config.token)
        return;
    system_call(SYS_SIGPROCMASK, UNBLOCK, (u64)&signal, (u64)&before, sizeof signal, 0, 0);
    send(why, 0, 0, 0, 0);
    if (before & signal)
        system_call(SYS_SIGPROCMASK, SET_MASK, (u64)&before, 0, sizeof before, 0, 0);
}

INLINE void report(enum tap_report what, u64 address, u64 size, u64 frame, enum shape shape)
{
    if (!address || !config.token || address * TAP_MULTIPLIER & config.unsampled)
        return;
    send(what, address, size, frame, shape);
    if (!(__builtin_ia32_rdtsc() * TAP_MULTIPLIER >> (64 - OFFER_BITS))) /* the clock stands in for a counter */
        offer_to_hold(TAP_PAUSE);
}

/* A release is reported before the real one and an allocation after it, or another thread's reuse of the address
 * could overtake the report. */
#define RELEASED(address) report(TAP_RELEASED, address, 0, 0, 0)
#define ALLOCATED(address, size, shape) report(TAP_ALLOCATED, address, size, FRAME, SHAPE_##shape)

INLINE u64 call(u64 real, u64 a, u64 b, u64 c) { return ((function *)real)(a, b, c, 0, 0); }

#define ALLOCATION(shape, size) \
    EXPORTED u64 tap_##shape(PARAMETERS) \
    { \
        u64 address = call(real, a, b, c); \
        ALLOCATED(address, size, shape); \
        return address; \
    }
ALLOCATION(MALLOC, a)
ALLOCATION(CALLOC, a * b)
ALLOCATION(MEMALIGN, b)

EXPORTED u64 tap_POSIX_MEMALIGN(PARAMETERS)
{
    u64 error = call(real, a, b, c);
    ALLOCATED((int)error ? 0 : *(u64 *)a, c, POSIX_MEMALIGN);
    return error;
}

/* If it fails, the old block lives on as this call's, of unknown size. That is where `p = realloc(p)` loses it. */
#define RESIZE(shape, size, frees) \
    EXPORTED u64 tap_##shape(PARAMETERS) \
    { \
        RELEASED(a); \
        u64 address = call(real, a, b, c); \
        ALLOCATED(address || (frees) ? address : a, address ? size : 0, shape); \
        return address; \
    }
RESIZE(REALLOC, b, !b)
RESIZE(REALLOCARRAY, b * c, !b || !c)

/* An allocator's own operator new may throw, and no exception can pass the tap's frame. So the tap asks the plain
 * function, which is all that the operator would do first. Only on failure is the real one needed. */
#define NEW(name, shape, attempt) \
    EXPORTED u64 tap_##name(PARAMETERS) \
    { \
        u64 size = a ? a : 1, address = attempt; \
        if (!address) \
            JUMP((function *)real)(a, b, c, real, plain); \
        ALLOCATED(address, a, shape); \
        return address; \
    }
NEW(NEW, MALLOC, call(plain, size, 0, 0))
NEW(NEW_ALIGNED, MEMALIGN, (b & (b - 1)) || !b ? 0 : call(plain, b, size, 0))

EXPORTED u64 tap_FREE(PARAMETERS)
{
    RELEASED(a);
    JUMP((function *)real)(a, b, c, real, plain);
}

/* Takes the place of the loader's empty _dl_debug_state, whose callers may count on it to change no register. */
_Static_assert(TAP_LOADER == 3, "the assembly has the number");
__asm__(".text\n.globl tap_loader\n.protected tap_loader\ntap_loader:\n"
        "push %rax; push %rcx; push %rdx; push %rsi; push %rdi; push %r8; push %r9; push %r10; push %r11\n"
        "mov $3, %edi; call offer_to_hold\n"
        "pop %r11; pop %r10; pop %r9; pop %r8; pop %rdi; pop %rsi; pop %rdx; pop %rcx; pop %rax; ret");

/* The start of `_exit` jumps here. leaktop takes that jump out during the hold, and the real function then runs, as
 * a scan can unwind that. If the jump is still there, the tap ends the process itself. */
_Static_assert(TAP_EXIT == 4 && __builtin_offsetof(struct tap_config, exit) == 16, "the assembly has the numbers");
__asm__(".text\n.globl tap_exit\n.protected tap_exit\ntap_exit:\n"
        "push %rdi; mov $4, %edi; call offer_to_hold; pop %rdi\n"
        "mov config+16(%rip), %rax; cmpb $0xe9, (%rax); je 1f; jmp *%rax\n"
        "1: mov $231, %eax; syscall; hlt");
