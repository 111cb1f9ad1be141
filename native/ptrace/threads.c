#include "threads.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "clock.h"
#include "facts.h"
#include "failure.h"
#include "resume.h"
#include "tasks.h"
#include "timeouts.h"

#define CLONE3 435
/* A seize takes microseconds, unless the target is in an exec. */
#define LONGEST_SEIZE (20 * MILLISECOND)
/* Close looks at running threads add to the pause. Those that come after so much go by an older look. */
#define LONGEST_CLOSE_LOOKS (3 * MILLISECOND)
/* While more threads than this have yet to stop, being woken by each would take the CPU from the rest. */
#define CROWD 16
#define CROWD_NAP 200 /* microseconds */
/* A thread that has waited so long for a disk may take seconds more. */
#define LONGEST_BLOCKED (50 * MILLISECOND)
/* Waiting for a new wait to begin: its timeout grows by one interval at most, and the kernel itself rounds a
 * socket's timeout by more. Both watches leave room within the helper's deadline. */
#define WATCH_INTERVAL (2 * MILLISECOND)
#define LONGEST_WATCH SECOND

struct thread *threads;
size_t thread_count;
long longest_pause;
static long paused_at;

#define EACH(thread) for (struct thread *thread = threads; thread < threads + thread_count; thread++)

/* ---- Finding threads ---- */

static bool is_known(pid_t tid)
{
    EACH(thread)
        if (thread->tid == tid)
            return true;
    return false;
}

static void add_thread(pid_t tid)
{
    struct thread *grown = realloc(threads, (thread_count + 1) * sizeof *threads);
    must(grown, "memory");
    threads = grown;
    int seccomp_mode = read_status(tid).seccomp_mode, call_file = keep_thread_file(tid, "syscall");
    threads[thread_count++] = (struct thread){.tid = tid, .seccomp_mode = seccomp_mode, .call_file = call_file};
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

struct thread *first_stopped(void)
{
    EACH(thread)
        if (thread->phase == STOPPED)
            return thread;
    return NULL;
}

/* ---- Asking a thread to stop ---- */

static volatile sig_atomic_t seizing; /* the id of the thread, or 0 */

/* An exec waits for us to reap the threads that it has killed, and makes PTRACE_SEIZE wait for it. So a timer ticks,
 * and two ticks within one seize end the helper. */
static void give_way(int signal)
{
    static pid_t at_last_tick;
    (void)signal;
    if (seizing && seizing == at_last_tick) {
        seizing = 0;
        fail("slow", ETIMEDOUT);
    }
    at_last_tick = seizing;
}

static void start_ticking(void)
{
    static bool started;
    struct timeval tick = {.tv_usec = LONGEST_SEIZE / 2};
    if (!started) {
        signal(SIGALRM, give_way);
        started = setitimer(ITIMER_REAL, &(struct itimerval){tick, tick}, NULL) == 0;
    }
}

static void interrupt(struct thread *thread)
{
    start_ticking();
    seizing = thread->tid;
    /* Without TRACESYSGOOD, our death at a system call stop would deliver a SIGTRAP. */
    int error = ptrace(PTRACE_SEIZE, thread->tid, 0, PTRACE_O_TRACESYSGOOD) == 0 ? 0 : errno;
    seizing = 0;
    if (error && read_task(thread->tid).state != EXITED)
        fail("seize", error);
    thread->phase = GONE;
    if (error)
        return;
    /* Its id may have passed to a stranger since the listing. Our exit lets go of that, unstopped. */
    if (!belongs_to_target(thread->tid))
        fail("gone", ESRCH);
    paused_at = paused_at ? paused_at : now();
    if (ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0) != 0)
        fail(errno == ESRCH ? "gone" : "interrupt", errno);
    thread->phase = INTERRUPTED;
}

/* Looks at the thread again, and gives whether to stop it. If not, its phase says why. */
static bool should_stop(struct thread *thread, bool closely)
{
    bool was_transferring = thread->sighting.effect == CUTS_SHORT;
    struct sighting *sighting = &thread->sighting;
    if (is_as_harmless(sighting, thread->call_file))
        return true;
    *sighting = look_at(thread->tid, thread->seccomp_mode, closely);
    if (sighting->state == AWAKE && was_transferring)
        sighting->effect = CUTS_SHORT; /* it may only have been woken to move the next part */
    if (sighting->state == NO_THREAD) {
        thread->phase = GONE;
    } else if (sighting->effect != NONE) {
        thread->phase = LEFT_ASLEEP;
        put_call(&thread->registers, &sighting->call);
    }
    return sighting->state != NO_THREAD && sighting->effect == NONE;
}

/* Fails if the program's code may run although this thread was left alone. */
static void require_rest(const struct thread *thread)
{
    long number = thread->sighting.call.number;
    if (thread->phase != LEFT_ASLEEP)
        return;
    if (thread->sighting.state == AWAKE)
        fail("transfer", EAGAIN);
    if (!target_is_frozen() && (number == SYS_vfork || number == SYS_clone || number == CLONE3))
        fail("slow", ETIMEDOUT); /* its child may be running in the same memory */
}

/* ---- Waiting for it ---- */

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
        if (read_task(thread->tid).state == EXITED)
            thread->phase = GONE;
    } else if (STOP_EVENT(status) == PTRACE_EVENT_STOP) {
        if (ptrace(PTRACE_GETREGS, thread->tid, 0, &thread->registers) != 0)
            return false; /* it is being killed */
        thread->phase = STOPPED;
        if (STOP_SIGNAL(status) == SIGTRAP) /* or else a real SIGSTOP interrupted it */
            thread->deadline = hide_interruption(thread->tid, thread->seccomp_mode, &thread->registers, &thread->sighting);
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
    sigtimedwait(&child, NULL, &(struct timespec){.tv_nsec = MILLISECOND * 1000});
}

static void await_stops(long patience)
{
    EACH(thread) {
        while (!has_settled(thread)) {
            /* A thread that waits for a disk or a vfork child cannot stop. Do not hold the rest for it. */
            long held = now() - paused_at;
            if (held > patience || (held > LONGEST_BLOCKED && thread_count > 1 && read_task(thread->tid).state == 'D'))
                fail("slow", ETIMEDOUT);
            if (threads + thread_count - thread > CROWD)
                usleep(CROWD_NAP);
            else
                await_news();
        }
    }
}

/* ---- Stopping ---- */

/* Gives whether it interrupted any. Each is looked at right before its interruption, so that it has only
 * microseconds in which to enter a call that must not be interrupted. */
static bool interrupt_all(int phase)
{
    bool any = false;
    long spent_on_running = 0;
    EACH(thread) {
        if ((int)thread->phase != phase)
            continue;
        long began = now();
        bool stopping = should_stop(thread, spent_on_running < LONGEST_CLOSE_LOOKS);
        spent_on_running += thread->sighting.state == AWAKE ? now() - began : 0;
        if (stopping) {
            interrupt(thread);
            any = true;
        }
        require_rest(thread);
    }
    return any;
}

/* It goes in rounds: list the threads, look at each new one and interrupt it unless that would disturb it, and wait
 * until those have stopped. If that takes too long, the failure lets all go, and leaktop tries again. */
void stop_threads(long patience)
{
    /* One that exits before it is seized may have started another, so only a list with no news is final. */
    while (!add_new_threads()) {
        if (paused_at && now() > paused_at + 2 * patience)
            fail("slow", ETIMEDOUT);
        bool first_round = !paused_at;
        EACH(thread) { /* spares the target a vain pause, and does the slow first look outside it */
            if (first_round && thread->phase == UNTOUCHED && !should_stop(thread, false)) {
                require_rest(thread);
                thread->phase = UNTOUCHED;
            }
        }
        interrupt_all(UNTOUCHED);
        await_stops(patience);
        if (thread_count == 1 && paused_at) /* so far it has only waited for a CPU, and held up no other */
            paused_at = now();
    }
    EACH(thread)
        if (thread->phase != GONE)
            return;
    fail("gone", ESRCH);
}

void catch_wakers(long patience)
{
    if (interrupt_all(LEFT_ASLEEP)) {
        await_stops(now() - paused_at + patience);
        stop_threads(now() - paused_at + patience);
    }
}

/* The first of the threads that were left asleep only for the sake of a timeout. */
static struct thread *first_timed(void)
{
    EACH(thread)
        if (thread->phase == LEFT_ASLEEP && thread->sighting.effect == RESTARTS_TIMEOUT)
            return thread;
    return NULL;
}

void stop_at_least_one(long patience)
{
    struct thread *timed = first_timed();
    if (first_stopped())
        return;
    if (!timed)
        fail("waiting", EAGAIN);
    long switches = read_status(timed->tid).switches;
    for (long end = now() + LONGEST_WATCH; read_status(timed->tid).switches == switches; usleep(WATCH_INTERVAL))
        if (now() > end)
            fail("timed", EAGAIN);
    if (should_stop(timed, true) || timed->sighting.effect == RESTARTS_TIMEOUT)
        interrupt(timed);
    await_stops(patience);
    stop_threads(patience);
    catch_wakers(patience);
    if (!first_stopped())
        fail("timed", EAGAIN);
}

void stop_one_thread(pid_t tid, long patience)
{
    add_thread(tid);
    if (should_stop(threads, true)) {
        interrupt(threads);
        await_stops(patience);
        paused_at = now(); /* until now it has only waited for a CPU */
    }
    close(threads->call_file);
}

/* ---- Letting go ---- */

static void release(struct thread *thread)
{
    if (thread->phase != STOPPED)
        return;
    thread->phase = GONE;
    if (thread->deadline != NO_DEADLINE && !thread->lent)
        keep_deadline(thread->tid, thread->seccomp_mode, &thread->registers, thread->deadline);
    ptrace(PTRACE_DETACH, thread->tid, 0, 0);
}

void release_threads(void)
{
    size_t count = thread_count;
    thread_count = 0; /* a failure from here on comes back here */
    for (size_t i = 0; i < count; i++)
        release(&threads[i]);
    if (paused_at && now() - paused_at > longest_pause)
        longest_pause = now() - paused_at;
    paused_at = 0;

    /* One that was interrupted but has yet to stop still needs its interruption hidden. It may lack CPU time, or
     * wait for a FUSE server's answer. Only the first is sure to pass. */
    long given_up = now() + LONGEST_WATCH;
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (struct thread *thread = threads; thread < threads + count; thread++) {
            char state = thread->phase == INTERRUPTED ? read_task(thread->tid).state : EXITED;
            waiting |= !has_settled(thread) && (state == 'R' || state == 't' || (state != EXITED && now() < given_up));
            release(thread);
        }
        if (waiting)
            await_news();
    }
}
