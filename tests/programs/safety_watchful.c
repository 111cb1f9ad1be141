/* A target that checks itself, and exits with "broken: WHAT" if anything about it changes.
 * To each line it answers "ok N" once every check has run again; N counts the needless EINTRs of epoll_wait.
 * With the argument `spin` it has one thread, which is almost never in the kernel. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "safety_registers.h"

enum { REGISTERS, HEAP, OTHER_HEAP, SIGNALS, COMINGS, CHECKS };
static atomic_ulong rounds[CHECKS], interruptions, signals_sent, signals_taken;
#ifndef NAP_MILLISECONDS
#define NAP_MILLISECONDS 1
#endif
static const struct timespec nap = {.tv_nsec = NAP_MILLISECONDS * 1000000};

static void require(bool holds, const char *what)
{
    if (!holds) {
        dprintf(STDOUT_FILENO, "broken: %s\n", what);
        _exit(1);
    }
}

static void check_own_state(uint64_t *seed, uint64_t spins, const struct timespec *sleep)
{
    sigset_t before = {0}, after = {0};
    pthread_sigmask(SIG_BLOCK, NULL, &before);
    int error = errno = next_random(seed);
    const char *changed = check_registers(seed, spins, sleep);
    require(!changed, changed);
    require(*(volatile int *)&errno == error, "errno");
    pthread_sigmask(SIG_BLOCK, NULL, &after);
    require(!memcmp(&before, &after, sizeof before), "the signal mask");
}

struct block {
    unsigned char *bytes, fill;
    size_t size;
};

static void check_heap(struct block blocks[64], uint64_t *seed)
{
    for (int i = 0; i < 4; i++) {
        uint64_t random = next_random(seed);
        struct block *block = &blocks[random % 64];
        size_t size = 1 + (random >> 8) % 300, kept = 0;
        unsigned char fill = 0;
        errno = EDOM;
        if (random >> 20 & 1) {
            block->bytes = realloc(block->bytes, size);
            kept = size < block->size ? size : block->size, fill = block->fill;
        } else {
            for (size_t at = 0; at < block->size; at++)
                require(block->bytes[at] == block->fill, "a block's contents");
            free(block->bytes);
            kept = random >> 21 & 1 ? size : 0;
            block->bytes = kept ? calloc(1, size) : malloc(size);
        }
        require(block->bytes && *(volatile int *)&errno == EDOM, "an allocation's result or errno");
        for (size_t at = 0; at < kept; at++)
            require(block->bytes[at] == fill, "a new block's contents");
        memset(block->bytes, block->fill = random >> 32, block->size = size);
    }
}

static void *use_heap(void *check)
{
    struct block blocks[64] = {0};
    for (uint64_t seed = (uint64_t)check;; rounds[(long)check]++) {
        check_heap(blocks, &seed);
        check_own_state(&seed, 1, &nap);
    }
    return NULL;
}

static void take_signal(int number, siginfo_t *info, void *context)
{
    require(info->si_code == SI_QUEUE && info->si_value.sival_ptr == (void *)signals_taken++, "a signal's order");
}

static void *take_signals(void *unused)
{
    sigset_t none;
    sigemptyset(&none);
    for (;;) {
        unsigned long before = signals_taken;
        sigsuspend(&none);
        require(signals_taken > before, "sigsuspend returned with no signal");
        rounds[SIGNALS]++;
    }
    return NULL;
}

static void *wait_for_nothing(void *epoll)
{
    for (struct epoll_event event;; interruptions++)
        require(epoll_wait((long)epoll, &event, 1, -1) < 0 && errno == EINTR, "epoll_wait's result");
    return NULL;
}

static void *pass_by(void *unused) { return strdup("passing"); }

static void *come_and_go(void *unused)
{
    for (;; rounds[COMINGS]++) {
        pthread_t thread;
        void *text;
        require(!pthread_create(&thread, NULL, pass_by, NULL) && !pthread_join(thread, &text), "a thread");
        require(!strcmp(text, "passing"), "a thread's result");
        free(text);
        for (int i = 0; i < 2; i++)
            require(!sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_ptr = (void *)signals_sent++}), "sigqueue");
        if (rounds[COMINGS] % 16 == 0) {
            int status;
            pid_t child = rounds[COMINGS] % 32 ? fork() : vfork();
            if (!child)
                _exit(pass_by(NULL) ? 7 : 0);
            require(waitpid(child, &status, 0) == child && status == 7 << 8, "a child's status");
        }
        require(!nanosleep(&nap, NULL), "the result of a sleep");
    }
    return NULL;
}

static void *answer(void *unused)
{
    for (char letter; read(STDIN_FILENO, &letter, 1) == 1;) {
        if (letter != '\n')
            continue;
        unsigned long before[CHECKS], sent = signals_sent;
        for (int check = 0; check < CHECKS; check++)
            before[check] = rounds[check];
        for (int check = 0; check < CHECKS; check++)
            while (rounds[check] == before[check] || signals_taken < sent)
                usleep(NAP_MILLISECONDS * 500);
        dprintf(STDOUT_FILENO, "ok %lu\n", interruptions);
    }
    _exit(0);
}

static _Noreturn void spin(void)
{
    struct block blocks[64] = {0};
    dprintf(STDOUT_FILENO, "ready\n");
    for (uint64_t seed = 1;;) {
        bool asked = poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0) > 0;
        check_own_state(&seed, 300000, NULL);
        check_heap(blocks, &seed);
        char letter;
        if (asked && read(STDIN_FILENO, &letter, 1) != 1)
            _exit(0);
        if (asked && letter == '\n')
            dprintf(STDOUT_FILENO, "ok 0\n");
    }
}

int main(int argc, char **argv)
{
    sigset_t queued;
    sigemptyset(&queued);
    sigaddset(&queued, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &queued, NULL);
    if (argc > 1)
        spin();
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = take_signal, .sa_flags = SA_SIGINFO}, NULL);
    pthread_t thread;
    pthread_create(&thread, NULL, use_heap, (void *)HEAP);
    pthread_create(&thread, NULL, use_heap, (void *)OTHER_HEAP);
    pthread_create(&thread, NULL, take_signals, NULL);
    pthread_create(&thread, NULL, wait_for_nothing, (void *)(long)epoll_create1(0));
    pthread_create(&thread, NULL, come_and_go, NULL);
    pthread_create(&thread, NULL, answer, NULL);
    dprintf(STDOUT_FILENO, "ready\n");
    for (uint64_t seed = 1;; rounds[REGISTERS]++)
        check_own_state(&seed, 2000, &nap);
}
