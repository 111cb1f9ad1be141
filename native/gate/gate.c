/* The gate: what the target's GOT slots point at while it is traced.
 *
 * It takes no lock, makes no system call, allocates nothing of its own and needs no relocation. Most calls leave by
 * a tail jump. The rest pass a one-byte no-op, on which leaktop has a uprobe; without leaktop, that is
 * all they do. No function that can throw or be cancelled is ever called with a gate frame on the stack. */
#include "calls.h"
#include "functions.h"
#include "objects.h"
#include "split.h"
#include "trim.h"

/* The gate is the .text section alone, so its settings lie among its code. Its first word is never 0, which tells
 * a whole gate from one that is still being mapped. */
#define LABEL(name) ".globl " #name "\n.protected " #name "\n" #name ":\n"
#define REAL_WORD(shape, name) LABEL(real_##name) ".quad 0\n"
#define TEXT_OF(value) #value
#define ZEROS(count) ".zero " TEXT_OF(count) "\n"
#define CONFIG_BYTES 560 /* the assembler cannot take a sizeof */
#define OBJECT_CONFIG_BYTES 72
_Static_assert(sizeof(struct gate_config) == CONFIG_BYTES && sizeof(struct object_config) == OBJECT_CONFIG_BYTES, "");
__asm__(".text\n.p2align 12\n" LABEL(gate_start) ".asciz \"leaktop\"\n"
        LABEL(config) ZEROS(CONFIG_BYTES) LABEL(object_config) ZEROS(OBJECT_CONFIG_BYTES)
        USUAL_FUNCTIONS(REAL_WORD) OTHER_FUNCTIONS(REAL_WORD)
        LABEL(probe_allocated) "nop; ret\n" LABEL(probe_released) "nop; ret\n" LABEL(past_probes));
extern EXPORTED const struct gate_config config;

EXPORTED u64 hop_malloc(u64 size); /* the real malloc; see PASS_ON */

static bool is_nested(u64 caller)
{
    for (const struct range *range = config.inner; range < config.inner + INNER_RANGES && range->size; range++)
        if (caller - range->start < range->size)
            return true;
    return false;
}

static void report_allocation(u64 address, u64 size, enum shape shape, u32 bucket, const u64 *frame)
{
    if (!is_on() || switch_off_if_abandoned())
        return;
    if (!address || is_nested(frame[1]) || is_moving_an_object()) {
        take_back_call(bucket);
        return;
    }
    report_release(address, RELEASE_STALE);
    bucket = split(bucket, size, frame);
    follow(address, size, shape, bucket, choose(bucket, size), frame);
}

#define SLOW_ALLOCATION(shape, size) \
    SLOW_PATH u64 slow_##shape(PARAMETERS) \
    { \
        prefetch_plan(bucket); \
        u64 address = call(*real, a, b, c); \
        report_allocation(address, size, SHAPE_##shape, bucket, FRAME); \
        return address; \
    }
SLOW_ALLOCATION(MALLOC, a)
SLOW_ALLOCATION(CALLOC, a * b)
SLOW_ALLOCATION(MEMALIGN, b)

SLOW_PATH u64 slow_POSIX_MEMALIGN(PARAMETERS)
{
    u64 error = call(*real, a, b, c);
    report_allocation((int)error ? 0 : *(u64 *)a, c, SHAPE_POSIX_MEMALIGN, bucket, FRAME);
    return error;
}

#define SLOW_RESIZE(shape, size, frees) \
    SLOW_PATH u64 slow_##shape(PARAMETERS) \
    { \
        bool was_recorded = report_release(a, RELEASE_RESIZE); \
        u64 address = call(*real, a, b, c); \
        if (was_recorded && !address && !(frees) && is_on() && remember(a)) \
            probe_released(state->control.token, a, RELEASE_UNDO); \
        report_allocation(address, size, SHAPE_##shape, bucket, FRAME); \
        return address; \
    }
SLOW_RESIZE(REALLOC, b, !b)
SLOW_RESIZE(REALLOCARRAY, b * c, !b || !c)

/* Does what operator new would do first. Only on failure is the real one needed, and it may throw. */
#define SLOW_NEW(name, shape, attempt) \
    SLOW_PATH u64 slow_##name(PARAMETERS) \
    { \
        prefetch_plan(bucket); \
        u64 size = a ? a : 1, address = attempt; \
        report_allocation(address, a, shape, bucket, FRAME); \
        if (!address) \
            JUMP((function *)*real)(a, b, c, real, bucket); \
        return address; \
    }
SLOW_NEW(NEW, SHAPE_MALLOC, hop_malloc(size))
SLOW_NEW(NEW_ALIGNED, SHAPE_MEMALIGN, (b & (b - 1)) || !b ? 0 : call(config.memalign, b, size, 0))

/* The real operator new would come through the gate again, by malloc's slot, so the gate does its job.
 * This is for the plain forms alone, which have one argument. */
SLOW_PATH HOT u64 new_by_malloc(PARAMETERS)
{
    (void)b, (void)c, (void)bucket;
    u64 address = hop_malloc(a);
    if (unlikely(!address))
        JUMP((function *)*real)(a, 0, 0, 0, 0);
    return address;
}

SLOW_PATH u64 slow_FREE(PARAMETERS)
{
    report_release(a, RELEASE_FREE);
    JUMP((function *)*real)(a, b, c, real, bucket);
}

#define SMALL_BYTES 448
#define MOST_FILE_BYTES 1536 /* glibc's have 472 to 568, by the build, and musl's 1,264 */

/* A FILE is counted by its opener. */
INLINE bool is_malloc_due(u64 caller, u64 size, u64 *bucket)
{
    bool is_file = size - SMALL_BYTES <= MOST_FILE_BYTES - SMALL_BYTES &&
                   caller - config.c_library.start < config.c_library.size;
    return is_due(is_file ? caller + ONCE(state->file_opener) : caller, size, bucket);
}

INLINE bool is_resize_due(u64 caller, u64 address, u64 size, u64 *bucket)
{
    *bucket = 0;
    if (unlikely(is_moving_an_object()))
        state->last_resized = address;
    return is_due(caller, size, bucket) || (is_on() && may_be_recorded(address));
}

/* A hop is one aligned word, so that leaktop can swap it whole for a direct jump, which spares a load from a cold
 * page. It is for hooks alone: they make no call, and so have no frame to undo. */
#define PASS_ON(name) \
    __asm__ volatile(".p2align 3\n" LABEL(hop_##name) "jmp *real_" #name "(%%rip); int3; int3" \
                     : \
                     : "D"(a), "S"(b), "d"(c)); \
    return 0 /* not reached; but told so, the compiler would lay this path out as the rare one */

SLOW_PATH u64 trim_first(PARAMETERS)
{
    take_trim_order(&config);
    JUMP((function *)*real)(a, b, c, real, bucket);
}

/* The whole decision, for each shape. Hooks come here by a tail jump, so the caller and rsp are still theirs. */
#define DECIDE(shape, takes_slow_path) \
    SLOW_PATH u64 decide_##shape(PARAMETERS) \
    { \
        if (unlikely(takes_slow_path)) \
            JUMP slow_##shape(a, b, c, real, bucket); \
        if (is_trim_ordered(&config, CALLER)) \
            JUMP trim_first(a, b, c, real, bucket); \
        if (slow_##shape == slow_NEW && mode_and_token() & 1 && a) \
            JUMP new_by_malloc(a, b, c, real, bucket); \
        JUMP((function *)*real)(a, b, c, real, 0); \
    }
DECIDE(MALLOC, is_malloc_due(CALLER, a, &bucket))
DECIDE(NEW, is_due(CALLER, a, &bucket))
DECIDE(NEW_ALIGNED, is_due(CALLER, a, &bucket))
DECIDE(CALLOC, is_due(CALLER, a * b, &bucket))
DECIDE(MEMALIGN, is_due(CALLER, b, &bucket))
DECIDE(POSIX_MEMALIGN, is_due(CALLER, c, &bucket))
DECIDE(REALLOC, is_resize_due(CALLER, a, b, &bucket))
DECIDE(REALLOCARRAY, is_resize_due(CALLER, a, b * c, &bucket))
DECIDE(FREE, is_on() && may_be_recorded(a))

/* fopen can be cancelled, so it is never called from here. The malloc beneath it records the FILE. */
SLOW_PATH u64 decide_OPEN(PARAMETERS)
{
    if (is_on())
        state->file_opener = CALLER;
    JUMP((function *)*real)(a, b, c, real, bucket);
}

/* Nearly all allocations are plain, and for a block that is neither a FILE nor large. Their hooks decide for
 * themselves, with one comparison to rule out both. */
#define COUNT_IF_SMALL(shape, least, name) \
    if (unlikely(a - least >= SMALL_BYTES)) \
        JUMP decide_##shape(a, b, c, &real_##name, bucket); \
    u64 multiplier = mode_and_token(); \
    if (unlikely(~multiplier & 1)) \
        JUMP decide_##shape(a, b, c, &real_##name, bucket); \
    if (unlikely(count_call(bucket = bucket_of(CALLER, a, multiplier)))) \
        JUMP slow_##shape(a, b, c, &real_##name, bucket)

#define BODY_MALLOC(name) \
    COUNT_IF_SMALL(MALLOC, 0, name); \
    PASS_ON(name)
#define BODY_NEW(name) \
    COUNT_IF_SMALL(NEW, 1, name); \
    JUMP new_by_malloc(a, b, c, &real_##name, bucket)
#define BODY_FREE(name) \
    if (unlikely(__builtin_expect(is_on(), 1) && may_be_recorded(a))) \
        JUMP slow_FREE(a, b, c, &real_##name, bucket); \
    PASS_ON(name)

#define USUAL_HOOK(shape, name) \
    extern EXPORTED const u64 real_##name; \
    EXPORTED HOT __attribute__((aligned(64))) u64 hook_##shape##__##name(PARAMETERS) \
    { \
        (void)real, (void)bucket; \
        BODY_##shape(name); \
    }
USUAL_FUNCTIONS(USUAL_HOOK)

#define OTHER_HOOK(shape, name) \
    extern EXPORTED const u64 real_##name; \
    EXPORTED u64 hook_##shape##__##name(PARAMETERS) \
    { \
        (void)real; \
        JUMP decide_##shape(a, b, c, &real_##name, bucket); \
    }
OTHER_FUNCTIONS(OTHER_HOOK)
