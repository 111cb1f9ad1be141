/* scan_hidden WAY: holds 100 blocks of 1,000 bytes in a way that a scan can overlook, and loses 30 of 2,000. */
#include <linux/io_uring.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>

#include "scan.h"

enum { HELD = 100, HELD_SIZE = 1000, LOST = 30, LOST_SIZE = 2000, STACK = 65536 };

static void *held_block(void) { return calloc(1, HELD_SIZE); }

static void in_timers(void)
{
    for (int i = 0; i < HELD; i++) {
        timer_t timer;
        struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN};
        event.sigev_value.sival_ptr = held_block();
        if (timer_create(CLOCK_MONOTONIC, &event, &timer))
            abort();
    }
}

/* The page leaves the page table, as under memory pressure, and keeps its contents. */
static void in_shared_memory(void)
{
    void **table = mmap(NULL, 1ul << 32, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (int i = 0; i < HELD; i++)
        table[(1 << 20) + i] = held_block();
    madvise(table, 1ul << 32, MADV_DONTNEED);
}

/* Each is the user data of a request that stays pending. The one slot of the ring is used again. */
static void in_io_uring(void)
{
    struct io_uring_params parameters = {0};
    int ring = syscall(SYS_io_uring_setup, 1, &parameters), ends[2];
    if (ring < 0 || pipe(ends))
        abort();
    char *queue = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *request = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    for (int i = 0; i < HELD; i++) {
        *request = (struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = ends[0], .poll32_events = POLLIN};
        request->user_data = (long)held_block();
        ++*(unsigned *)(queue + parameters.sq_off.tail);
        if (syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0) != 1)
            abort();
    }
}

/* As the operands of `movabs`. With a step of 45 bytes, one of them crosses from a page into the next. */
static void in_code(void)
{
    char *code = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < HELD; i++) {
        void *block = held_block();
        memcpy(code + 45 * i + 41, "\x48\xb8", 2);
        memcpy(code + 45 * i + 43, &block, 8);
    }
    mprotect(code, 8192, PROT_READ | PROT_EXEC);
}

/* The program takes memory from the break itself, so malloc's heap goes on beyond a gap. */
static void beyond_the_break(void)
{
    static void *volatile fillers[4];
    void **own = sbrk(12344);
    for (int i = 0; i < 4; i++)
        fillers[i] = calloc(1, 100000);
    for (int i = 0; i < HELD; i++)
        own[i] = held_block();
    escape((void *)fillers);
}

__attribute__((noinline)) static void *lose(void *count)
{
    void *volatile blocks[LOST];
    for (long i = 0; i < (long)count; i++)
        blocks[i] = calloc(1, LOST_SIZE);
    return escape((void *)blocks) ? NULL : count;
}

/* glibc keeps their stacks for reuse, with the pointers still on them. */
static void lose_in_threads_that_exit(void)
{
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, lose, (void *)(LOST / 3));
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}

static void wait_for_the_end(void)
{
    say("ready");
    while (hear())
        ;
}

static void on_signal(int number) { wait_for_the_end(); }

/* This frame lies below the stack that the thread goes on to. */
__attribute__((noinline)) static void in_a_suspended_frame(char *stack, int by_signal)
{
    static ucontext_t here, there;
    void *volatile blocks[HELD];
    for (int i = 0; i < HELD; i++)
        blocks[i] = held_block();
    scrub();
    stack_t other = {.ss_sp = stack, .ss_size = STACK};
    if (by_signal) {
        sigaltstack(&other, NULL);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
        raise(SIGUSR1);
    }
    getcontext(&there);
    there.uc_stack = other;
    makecontext(&there, wait_for_the_end, 0);
    swapcontext(&here, &there);
    escape((void *)blocks);
}

/* Their pointers stay behind, far down in the unused part of the stack. */
__attribute__((noinline)) static void lose_deep_down(void)
{
    char depth[STACK];
    escape(depth);
    lose((void *)LOST);
    escape(depth);
}

int main(int argc, char **argv)
{
    char stack[STACK] = {0};
    const char *way = argv[1];
    free(escape(malloc(1)));
    if (!strcmp(way, "threads"))
        lose_in_threads_that_exit();
    else if (!strcmp(way, "dead-stack"))
        lose_deep_down();
    else
        lose((void *)LOST);
    scrub();
    if (!strcmp(way, "timers"))
        in_timers();
    if (!strcmp(way, "shared"))
        in_shared_memory();
    if (!strcmp(way, "io_uring"))
        in_io_uring();
    if (!strcmp(way, "code"))
        in_code();
    if (!strcmp(way, "break"))
        beyond_the_break();
    if (!strcmp(way, "coroutine") || !strcmp(way, "signal"))
        in_a_suspended_frame(stack, !strcmp(way, "signal"));
    scrub();
    wait_for_the_end();
}
