#include "threads.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "clock.h"
#include "failure.h"
#include "tasks.h"
#include "waits.h"

#define SEIZING_MICROSECONDS 20000
#define CROWD 16
#define BLOCKED_MICROSECONDS 50000

struct thread *threads;
size_t thread_count;
long longest_pause;
static long paused_at;

static bool is_known(pid_t tid)
{
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].tid == tid)
            return true;
    return false;
}

static void add_thread(pid_t tid)
{
    struct thread *grown = realloc(threads, (thread_count + 1) * sizeof *threads);
    if (!grown)
        fail("memory", errno);
    threads = grown;
    struct thread *thread = &threads[thread_count++];
    *thread = (struct thread){.tid = tid};
    struct status status = read_status(tid);
    char state = status.state;
    thread->seccomp_mode = status.seccomp_mode;
    if (state == EXITED)
        thread->phase = GONE;
    /* Not during the pause: an exec can hold up that file. */
    if (state == 'S' && !paused_at && waits_in_long_write(tid))
        fail("writing", EAGAIN);
}

/* Whether the known threads were all that there are. */
static bool add_new_threads(void)
{
    size_t before = thread_count;
    struct listing listing = list_threads();
    for (size_t i = 0; i < listing.count; i++)
        if (!is_known(listing.tids[i]))
            add_thread(listing.tids[i]);
    free(listing.tids);
    return listing.whole && thread_count == before;
}

/* An exec waits for us to reap the threads that it has killed, and makes PTRACE_SEIZE wait for it. */
static void give_way(int signal)
{
    static const char answer[] = "failed slow 0\n";
    _exit(write(STDOUT_FILENO, answer, sizeof answer - 1) < 0 ? signal : 1);
}

static void set_alarm(long microseconds)
{
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {microseconds / 1000000, microseconds % 1000000}}, NULL);
}

static void seize(size_t first, long patience)
{
    signal(SIGALRM, give_way);
    set_alarm(SEIZING_MICROSECONDS + patience);
    for (struct thread *thread = threads + first; thread < threads + thread_count; thread++) {
        /* Without TRACESYSGOOD, our death at a system call stop would deliver a SIGTRAP. */
        if (thread->phase == GONE || ptrace(PTRACE_SEIZE, thread->tid, 0, PTRACE_O_TRACESYSGOOD) == 0)
            continue;
        int error = errno;
        if (read_status(thread->tid).state != EXITED)
            fail("seize", error);
        thread->phase = GONE;
    }
    set_alarm(0);
    /* A thread's id may have passed to a stranger since the listing. Our exit lets go of that, unstopped. */
    for (struct thread *thread = threads + first; thread < threads + thread_count; thread++)
        if (thread->phase != GONE && !belongs_to_target(thread->tid))
            fail("gone", ESRCH);
}

static void interrupt(size_t first)
{
    paused_at = paused_at ? paused_at : now();
    for (struct thread *thread = threads + first; thread < threads + thread_count; thread++) {
        if (thread->phase == GONE)
            continue;
        if (ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0) != 0)
            fail(errno == ESRCH ? "gone" : "interrupt", errno);
        thread->phase = INTERRUPTED;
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
    if (thread->phase != INTERRUPTED)
        return true;
    int status = poll_stop(thread->tid, WNOHANG);
    if (status < 0) {
        /* An error here need not mean that it is gone, and it must not be taken for stopped either. */
        if (read_status(thread->tid).state == EXITED)
            thread->phase = GONE;
    } else if (status >> 8 == PTRACE_EVENT_STOP) {
        if (ptrace(PTRACE_GETREGS, thread->tid, 0, &thread->registers) != 0)
            return false; /* it is being killed */
        thread->phase = STOPPED;
        if ((status & 0xff) == SIGTRAP) /* or else a real SIGSTOP interrupted it */
            hide_interruption(thread->tid, thread->seccomp_mode, &thread->registers);
    } else if (status) { /* a signal came first: deliver it, and stop at its handler */
        ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
        ptrace(PTRACE_CONT, thread->tid, 0, status);
    }
    return thread->phase != INTERRUPTED;
}

static void await_news(void)
{
    sigset_t child; /* blocked since the start */
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigtimedwait(&child, NULL, &(struct timespec){.tv_nsec = 1000000});
}

static void stop_from(size_t first, long patience)
{
    seize(first, patience);
    interrupt(first);
    for (struct thread *thread = threads + first; thread < threads + thread_count; thread++) {
        while (!has_settled(thread)) {
            /* A thread that waits for a disk or a vfork child cannot stop. Do not hold the rest for it. */
            long held = now() - paused_at;
            if (held > patience || (held > BLOCKED_MICROSECONDS && thread_count > 1 && read_status(thread->tid).state == 'D'))
                fail("slow", ETIMEDOUT);
            if (threads + thread_count - thread > CROWD)
                usleep(200); /* to be woken by each would take the CPU from the rest */
            else
                await_news();
        }
    }
    if (thread_count == 1) /* so far it has only waited for a CPU, and held up no other */
        paused_at = now();
}

void stop_threads(long patience)
{
    /* One that exits before it is seized may have started another, so only a list with no news is final. */
    for (size_t first = 0; !add_new_threads(); first = thread_count) {
        if (paused_at && now() > paused_at + 2 * patience)
            fail("slow", ETIMEDOUT);
        stop_from(first, patience);
    }
    size_t kept = 0;
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].phase == STOPPED)
            threads[kept++] = threads[i];
    thread_count = kept;
    if (!kept)
        fail("gone", ESRCH);
}

bool stop_one_thread(pid_t tid, long patience)
{
    add_thread(tid);
    stop_from(0, patience);
    return threads[0].phase == STOPPED;
}

static void release(struct thread *thread)
{
    if (thread->phase == STOPPED) {
        ptrace(PTRACE_DETACH, thread->tid, 0, 0);
        thread->phase = GONE;
    }
}

void release_threads(void)
{
    size_t count = thread_count;
    thread_count = 0; /* a failure from here on comes back here */
    set_alarm(0);
    for (size_t i = 0; i < count; i++)
        release(&threads[i]);
    if (paused_at && now() - paused_at > longest_pause)
        longest_pause = now() - paused_at;
    paused_at = 0;

    /* One that was woken, but has had no CPU time yet, still needs its interruption hidden. */
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (struct thread *thread = threads; thread < threads + count; thread++) {
            char state = thread->phase == INTERRUPTED ? read_status(thread->tid).state : EXITED;
            waiting |= !has_settled(thread) && (state == 'R' || state == 't');
            release(thread);
        }
        if (waiting)
            await_news();
    }
}
