/* stop_obstacles KIND: is hard to stop in one way. It answers each line with "ok", or with what went wrong.
 *   computing  its only thread is hardly ever in a system call
 *   sqpoll     the same, and a kernel worker polls its io_uring
 *   streaming  a thread writes long pieces to a pipe without rest
 *   bursting   the same, but it computes between the pieces, and their reader is quick
 *   receiving  its only thread waits on a socket with a short timeout, over and over
 *   vector     it sleeps with the word MARK in a vector register alone, and MARK + 1 in rbx alone
 *   wiped      it sleeps with MARK in a vector register, and then for good with all of those reset
 *   sandboxed COMMAND...   runs the command under a seccomp filter that allows everything */
#include <errno.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PIECE_BYTES (1 << 20)
#define MARK 0x123456789a0

static const char *volatile complaint;
static char piece[PIECE_BYTES];
static int ends[2], bursting;

static void answer_if_asked(int milliseconds)
{
    char letter;
    if (poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, milliseconds) <= 0)
        return;
    if (read(STDIN_FILENO, &letter, 1) != 1)
        _exit(0);
    if (letter == '\n')
        dprintf(STDOUT_FILENO, "%s\n", complaint ? complaint : "ok");
}

static void *stream(void *unused)
{
    for (int short_writes = 0;;) {
        if (write(ends[1], piece, PIECE_BYTES) != PIECE_BYTES)
            complaint = ++short_writes > 2 ? "many writes were short" : "a write was short";
        for (volatile int spins = bursting ? 3000000 : 0; spins; spins--) {
        }
    }
    return NULL;
}

static void start_streaming(void)
{
    if (pipe(ends))
        exit(1);
    if (!fork()) {
        close(ends[1]);
        while (read(ends[0], piece, PIECE_BYTES) > 0)
            if (!bursting)
                usleep(100);
        _exit(0);
    }
    pthread_create(&(pthread_t){0}, NULL, stream, NULL);
}

static void sleep_with_marks(void)
{
    long number = SYS_pause;
    __asm__ volatile("movq %%rbx, %%xmm9; inc %%rbx; syscall" : "+a"(number) : "b"(MARK) : "rcx", "r11", "xmm9");
}

/* XRSTOR from an empty area resets the registers on every CPU. Some take zeroing them for the same. */
static void sleep_with_mark_wiped(void)
{
    static struct {
        _Alignas(64) int words[1024];
    } empty = {.words[6] = 0x1f80}; /* the usual MXCSR */
    long number = SYS_poll;
    __asm__ volatile("movq %%rbx, %%xmm9; xor %%ebx, %%ebx; syscall"
                     : "+a"(number), "+b"((long){MARK})
                     : "D"(0), "S"(0), "d"(10)
                     : "rcx", "r11", "xmm9");
    __asm__ volatile("xrstor %0" : : "m"(empty), "a"(3), "d"(0));
    number = SYS_pause;
    __asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11");
}

int main(int argc, char **argv)
{
    const char *kind = argv[1];
    if (!strcmp(kind, "sandboxed")) {
        struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
        return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}) || execv(argv[2], argv + 2);
    }
    struct io_uring_params ring = {.flags = IORING_SETUP_SQPOLL, .sq_thread_idle = 3600000};
    if (!strcmp(kind, "sqpoll") && syscall(SYS_io_uring_setup, 1, &ring) < 0)
        return 1;
    bursting = !strcmp(kind, "bursting");
    int streams = bursting || !strcmp(kind, "streaming");
    if (streams)
        start_streaming();
    if (!strcmp(kind, "receiving")) {
        socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
        setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_usec = 300000}, sizeof(struct timeval));
    }
    dprintf(STDOUT_FILENO, "ready\n");
    if (!strcmp(kind, "vector"))
        sleep_with_marks();
    if (!strcmp(kind, "wiped"))
        sleep_with_mark_wiped();
    int computes = !strcmp(kind, "computing") || !strcmp(kind, "sqpoll");
    for (;;) {
        if (!strcmp(kind, "receiving") && (recv(ends[0], piece, 1, 0) >= 0 || errno != EAGAIN))
            complaint = "a receive did not time out";
        for (volatile int spins = computes ? 1000000 : 0; spins; spins--) {
        }
        answer_if_asked(streams ? -1 : 0);
    }
}
