/* Stops every thread of a process, and lets them go as if nothing had happened. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "helper.h"

struct thread *threads;
size_t thread_count;
static long paused_at, released_at;

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

long pause_microseconds(void) { return released_at - paused_at; }

bool peek(pid_t tid, uint64_t address, uint64_t *word)
{
    errno = 0;
    *word = ptrace(PTRACE_PEEKDATA, tid, address, 0);
    return errno == 0;
}

bool poke(pid_t tid, uint64_t address, uint64_t word) { return ptrace(PTRACE_POKEDATA, tid, address, word) == 0; }

/* False for a thread that has exited: it no longer has an address space to report on. */
static bool read_status(pid_t tid, int *seccomp_mode)
{
    static char status[1 << 20]; /* the list of groups can be long */
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/status", tid);
    int file = open(path, O_RDONLY);
    ssize_t length = file < 0 ? -1 : read(file, status, sizeof status - 1);
    if (length < 0 && errno != ENOENT && errno != ESRCH)
        fail("status", errno);
    close(file);
    status[length < 0 ? 0 : length] = 0;
    const char *field = strstr(status, "\nSeccomp:");
    *seccomp_mode = field ? atoi(field + strlen("\nSeccomp:")) : 0;
    return strstr(status, "\nVmSize:") != NULL;
}

static bool is_known(pid_t tid)
{
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].tid == tid)
            return true;
    return false;
}

static void seize(pid_t tid)
{
    struct thread thread = {.tid = tid};
    if (!read_status(tid, &thread.seccomp_mode))
        return;
    /* Without TRACESYSGOOD, our death at a system call stop would deliver a SIGTRAP. */
    if (ptrace(PTRACE_SEIZE, tid, 0, PTRACE_O_TRACESYSGOOD) != 0) {
        int error = errno;
        if (read_status(tid, &thread.seccomp_mode))
            fail("seize", error);
        return;
    }
    struct thread *grown = realloc(threads, (thread_count + 1) * sizeof *threads);
    if (!grown)
        fail("memory", errno);
    threads = grown;
    threads[thread_count++] = thread;
}

static void seize_new_threads(pid_t pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *tasks = opendir(path);
    if (!tasks)
        fail("gone", errno);
    for (struct dirent *entry; (entry = readdir(tasks));) {
        pid_t tid = atoi(entry->d_name);
        if (tid > 0 && !is_known(tid))
            seize(tid);
    }
    closedir(tasks);
}

/* These return EINTR after any stop, though no handler ran and nothing was transferred. */
static bool is_never_restarted(long number)
{
    enum { SYS_IO_PGETEVENTS = 333, SYS_IO_URING_ENTER = 426, SYS_EPOLL_PWAIT2 = 441 };
    static const long calls[] = {
        SYS_epoll_wait, SYS_epoll_pwait, SYS_EPOLL_PWAIT2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop,
        SYS_io_getevents, SYS_IO_PGETEVENTS, SYS_IO_URING_ENTER, SYS_accept, SYS_accept4, SYS_connect,
        SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg,
        SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg,
    };
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (calls[i] == number)
            return true;
    return false;
}

/* Has an interrupted system call made again, unless a signal handler runs first. */
static void hide_interruption(struct thread *thread)
{
    struct user_regs_struct *registers = &thread->registers;
    long number = registers->orig_rax, result = registers->rax;
    const uint64_t arguments[6] = {registers->rdi, registers->rsi, registers->rdx,
                                   registers->r10, registers->r8,  registers->r9};
    bool spurious = result == -EINTR && is_never_restarted(number);
    /* The kernel would resume it through restart_syscall, which a sandbox may punish. */
    bool fatal = number >= 0 && result == -ERESTART_RESTARTBLOCK &&
                 !sandbox_allows(thread, SYS_restart_syscall, arguments);
    if (spurious || fatal) {
        registers->rax = -ERESTARTNOHAND;
        ptrace(PTRACE_SETREGS, thread->tid, 0, registers);
    }
}

/* WNOWAIT leaves a signal with its thread, so that it is still delivered should we die. */
static int poll_stop(pid_t tid, int flags)
{
    siginfo_t info = {0};
    if (waitid(P_PID, tid, &info, WSTOPPED | WEXITED | WNOWAIT | __WALL | flags) != 0)
        return -1;
    if (!info.si_pid)
        return 0;
    return info.si_code == CLD_TRAPPED ? info.si_status : -1;
}

int next_stop(pid_t tid)
{
    int status = poll_stop(tid, 0);
    if (status < 0)
        fail("gone", ESRCH);
    return status;
}

static bool has_settled(struct thread *thread)
{
    if (thread->stopped || thread->gone)
        return true;
    int status = poll_stop(thread->tid, WNOHANG);
    if (status < 0) {
        thread->gone = true;
    } else if (status >> 8 == PTRACE_EVENT_STOP) {
        thread->stopped = true;
        if (ptrace(PTRACE_GETREGS, thread->tid, 0, &thread->registers) != 0)
            fail("registers", errno);
        if ((status & 0xff) == SIGTRAP) /* or else a real SIGSTOP interrupted it */
            hide_interruption(thread);
    } else if (status) { /* a signal came first: deliver it, and stop at its handler */
        ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
        ptrace(PTRACE_CONT, thread->tid, 0, status);
    }
    return thread->stopped || thread->gone;
}

static void await_stops(size_t first, long deadline)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child, NULL);
    for (;;) {
        bool settled = true;
        for (size_t i = first; i < thread_count; i++)
            settled &= has_settled(&threads[i]);
        if (settled)
            return;
        /* A thread that waits for a disk or a vfork child cannot stop. Do not hold the rest for it. */
        if (now() > deadline)
            fail("slow", ETIMEDOUT);
        sigtimedwait(&child, NULL, &(struct timespec){.tv_nsec = 1000000});
    }
}

void stop_threads(pid_t pid, long patience_microseconds)
{
    seize_new_threads(pid);
    paused_at = now();
    for (size_t first = 0; first < thread_count;) {
        for (size_t i = first; i < thread_count; i++)
            ptrace(PTRACE_INTERRUPT, threads[i].tid, 0, 0);
        await_stops(first, paused_at + patience_microseconds);
        first = thread_count;
        seize_new_threads(pid);
    }
    size_t kept = 0;
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].stopped)
            threads[kept++] = threads[i];
    thread_count = kept;
    if (!kept)
        fail("gone", ESRCH);
}

void release_threads(void)
{
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].stopped)
            ptrace(PTRACE_DETACH, threads[i].tid, 0, 0);
    released_at = now();
}
