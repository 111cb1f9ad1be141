/* Waits in the system call that its argument names. Only SIGUSR1's handler may end the wait. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/rseq.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define IS(name) !strcmp(call, name)

static volatile sig_atomic_t handled;
static void handle(int number) { handled = 1; }

/* A restartable sequence that only an abort may leave. Gives 1 if the kernel has lost track of it. */
static long stay_in_sequence(void)
{
    struct rseq *area = (struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset);
    while (!handled)
        __asm__ goto(".pushsection .data\n.balign 32\n1: .long 0, 0\n.quad 2f, 3f - 2f, 4f\n.popsection\n"
                     "lea 1b(%%rip), %%rax\n mov %%rax, (%0)\n"
                     "2: cmpq $0, (%0)\n jne 2b\n"
                     "3: jmp %l[lost]\n .long %c1\n4:"
                     :
                     : "r"(&area->rseq_cs), "i"(RSEQ_SIG)
                     : "rax", "memory"
                     : lost);
    errno = EINTR;
    return -1;
lost:
    return 1;
}

static void forbid_restart_syscall(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_restart_syscall, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}))
        exit(1);
}

static long wait_in(const char *call)
{
    struct timespec hour = {.tv_sec = 3600};
    struct timeval same = {.tv_sec = 3600};
    struct epoll_event event;
    char bytes[1];
    sigset_t none, other;
    sigemptyset(&none);
    sigemptyset(&other);
    sigaddset(&other, SIGUSR2);
    int pair[2], word = 0, listener = socket(AF_UNIX, SOCK_STREAM, 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    if (bind(listener, &(struct sockaddr){AF_UNIX}, sizeof(sa_family_t)) || listen(listener, 1))
        exit(1);
    if (IS("sandboxed_sleep"))
        forbid_restart_syscall();
    if (IS("ppoll") || IS("epoll_pwait") || IS("sigsuspend")) {
        sigaddset(&other, SIGUSR1);
        sigprocmask(SIG_BLOCK, &other, NULL);
    }
    dprintf(STDOUT_FILENO, "ready\n");
    return IS("read")           ? read(STDIN_FILENO, bytes, 1)
           : IS("recv")         ? recv(pair[0], bytes, 1, 0)
           : IS("accept")       ? accept(listener, NULL, NULL)
           : IS("poll")         ? poll(NULL, 0, 3600000)
           : IS("ppoll")        ? ppoll(NULL, 0, &hour, &none)
           : IS("select")       ? select(0, NULL, NULL, NULL, &same)
           : IS("epoll_wait")   ? epoll_wait(epoll_create1(0), &event, 1, 3600000)
           : IS("epoll_pwait")  ? epoll_pwait(epoll_create1(0), &event, 1, -1, &none)
           : IS("sigsuspend")   ? sigsuspend(&none)
           : IS("sigtimedwait") ? sigtimedwait(&other, NULL, &hour)
           : IS("futex")        ? syscall(SYS_futex, &word, FUTEX_WAIT, 0, &hour)
           : IS("rseq")         ? stay_in_sequence()
                                : nanosleep(&hour, NULL);
}

int main(int argc, char **argv)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle}, NULL);
    long result = wait_in(argv[1]);
    printf("%ld %s, handled %d\n", result, strerrorname_np(errno), handled);
}
