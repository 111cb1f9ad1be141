/* The one list of blocking system calls, and of how each behaves when its thread is stopped.
 *
 * A stop wakes the thread as a signal would. What follows depends on what the call then returns inside the kernel:
 *
 *   ERESTARTSYS, ERESTARTNOINTR or ERESTARTNOHAND   The kernel makes it again, with the same arguments.
 *   ERESTART_RESTARTBLOCK   The kernel resumes it through restart_syscall, which a sandbox may forbid.
 *   EINTR                   The program would see that, so the helper has it made again (resume.c).
 *   a count                 Part of the work is done. Nothing can hide that.
 *
 * A call that is not listed here sleeps only inside a file system or a driver, which may do anything: a FUSE
 * server is told to abandon the request. */
#include "waits.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>

#include "facts.h"
#include "files.h"
#include "memory.h"
#include "tasks.h"

/* Calls and flags that are newer than the C library's headers may be. */
enum { IO_PGETEVENTS = 333, IO_URING_ENTER = 426, OPENAT2 = 437, EPOLL_PWAIT2 = 441, FUTEX_WAITV = 449, FUTEX2_WAIT = 455 };
enum { URING_WAITS = 1, URING_HAS_TIMEOUT = 8 };

static enum effect worse(enum effect one, enum effect other) { return one > other ? one : other; }

static size_t vector_bytes(uint64_t address, size_t count)
{
    struct iovec parts[IOV_MAX];
    size_t length = count <= IOV_MAX ? read_some_memory(address, parts, count * sizeof *parts) : 0, bytes = 0;
    for (size_t i = 0; i < length / sizeof *parts; i++)
        bytes += parts[i].iov_len;
    return bytes;
}

/* ---- Calls whose behaviour depends on their arguments. With a timeout, a socket gives EINTR. ---- */

static enum effect receiving(pid_t tid, int descriptor, bool wants_all)
{
    struct file file = examine_file(tid, descriptor);
    if (file.kind == STORED_FILE)
        return MAY_CHANGE;
    if (file.traits & LOW_WATER_MARK || (wants_all && file.traits & STREAM))
        return CUTS_SHORT;
    return file.traits & RECEIVE_TIMEOUT ? RESTARTS_TIMEOUT : NONE;
}

static enum effect sending(pid_t tid, int descriptor, size_t bytes)
{
    struct file file = examine_file(tid, descriptor);
    if (file.kind == STORED_FILE)
        return MAY_CHANGE;
    bool divisible = file.kind == TERMINAL || file.traits & STREAM;
    if (bytes > PIPE_BUF && (divisible || file.kind == PIPE))
        return CUTS_SHORT;
    if (divisible && bytes > 1) /* a few bytes are divided only if the buffer fills just then */
        return MAY_CHANGE;
    return file.traits & SEND_TIMEOUT ? RESTARTS_TIMEOUT : NONE;
}

#define RULE(name) static enum effect name(__attribute__((unused)) pid_t tid, const uint64_t *arguments)

RULE(by_read) { return receiving(tid, arguments[0], false); }
RULE(by_recvfrom) { return receiving(tid, arguments[0], arguments[3] & MSG_WAITALL); }
RULE(by_recvmsg) { return receiving(tid, arguments[0], arguments[2] & MSG_WAITALL); }
RULE(by_accept) { return examine_file(tid, arguments[0]).traits & RECEIVE_TIMEOUT ? RESTARTS_TIMEOUT : NONE; }
RULE(by_write) { return sending(tid, arguments[0], arguments[2]); }
RULE(by_writev) { return sending(tid, arguments[0], vector_bytes(arguments[1], arguments[2])); }
RULE(by_sendto) { return arguments[3] & MSG_DONTWAIT ? NONE : by_write(tid, arguments); }
/* Made again, it would time out with EALREADY in place of EINPROGRESS. */
RULE(by_connect) { return examine_file(tid, arguments[0]).traits & SEND_TIMEOUT ? MAY_CHANGE : NONE; }
/* It gives the events that it has, however few. */
RULE(by_io_getevents) { return (int64_t)arguments[1] > 1 ? CUTS_SHORT : NONE; }
RULE(by_fcntl) { return (int)arguments[1] == F_SETLKW || (int)arguments[1] == F_OFD_SETLKW ? NONE : MAY_CHANGE; }

RULE(by_sendmsg)
{
    struct msghdr message;
    if (arguments[2] & MSG_DONTWAIT || !read_memory(arguments[1], &message, sizeof message))
        return NONE;
    return sending(tid, arguments[0], vector_bytes((uint64_t)message.msg_iov, message.msg_iovlen));
}

RULE(by_recvmmsg)
{
    bool wants_several = (unsigned)arguments[2] > 1 && !(arguments[3] & (MSG_WAITFORONE | MSG_DONTWAIT));
    return worse(wants_several ? CUTS_SHORT : NONE, by_recvfrom(tid, arguments));
}

/* Once it has submitted anything, it returns that count in place of any error. */
RULE(by_io_uring_enter)
{
    unsigned to_submit = arguments[1], to_complete = arguments[2], flags = arguments[3];
    if (!(flags & URING_WAITS) || !to_complete)
        return NONE;
    if (to_submit || to_complete > 1)
        return CUTS_SHORT;
    return flags & URING_HAS_TIMEOUT ? RESTARTS_TIMEOUT : NONE;
}

/* Waiting for the other end of a FIFO is harmless. So is waiting for another process to give up a lease, whose
 * deadline is kept with the lease. Only the kernel function that it sleeps in tells those apart. */
RULE(by_open)
{
    (void)arguments;
    static const char *const harmless[] = {"wait_for_partner", "fifo_open", "pipe_wait", "__break_lease"};
    const char *function = read_thread_file(tid, "wchan");
    for (size_t i = 0; i < sizeof harmless / sizeof *harmless; i++)
        if (strstr(function, harmless[i]))
            return NONE;
    return MAY_CHANGE;
}

/* ---- The list ---- */

static const struct wait {
    int number;
    enum effect effect; /* if there is no rule */
    enum effect (*rule)(pid_t tid, const uint64_t *arguments);
    struct timeout timeout;
} waits[] = {
    /* Made again by the kernel, and with no timeout or an absolute one. */
    {.number = SYS_pause},
    {.number = SYS_rt_sigsuspend},
    {.number = SYS_wait4},
    {.number = SYS_waitid},
    {.number = SYS_flock},
    {.number = SYS_msgrcv},
    {.number = SYS_msgsnd},
    {.number = SYS_mq_timedreceive},
    {.number = SYS_mq_timedsend},
    {.number = SYS_syslog},
    {.number = SYS_restart_syscall},
    {.number = FUTEX_WAITV},
    {.number = FUTEX2_WAIT},
    {SYS_fcntl, .rule = by_fcntl},
    {SYS_open, .rule = by_open},
    {SYS_openat, .rule = by_open},
    {OPENAT2, .rule = by_open},

    /* Resumed through restart_syscall. */
    {SYS_poll, .timeout = {MILLISECONDS, .argument = 2, .kept_by_kernel = true}},
    {SYS_nanosleep, .timeout = {TIMESPEC, .argument = 0, .kept_by_kernel = true}},
    {SYS_clock_nanosleep, .timeout = {TIMESPEC, .argument = 2, .kept_by_kernel = true}},
    {SYS_futex, .timeout = {TIMESPEC, .argument = 3, .kept_by_kernel = true}},

    /* Made again by the kernel with the time that was left at the stop, so the stop itself would be added. */
    {SYS_select, .timeout = {TIMEVAL_LEFT, .argument = 4, .counter_argument = 0}},
    {SYS_pselect6, .timeout = {TIMESPEC_LEFT, .argument = 4, .counter_argument = 0}},
    {SYS_ppoll, .timeout = {TIMESPEC_LEFT, .argument = 2, .counter_argument = 1}},

    /* They forget how long they have waited, and all but io_pgetevents give EINTR. */
    {SYS_epoll_wait, .timeout = {MILLISECONDS, .argument = 3}},
    {SYS_epoll_pwait, .timeout = {MILLISECONDS, .argument = 3}},
    {EPOLL_PWAIT2, .timeout = {TIMESPEC, .argument = 3}},
    {SYS_rt_sigtimedwait, .timeout = {TIMESPEC, .argument = 2}},
    {.number = SYS_semop},
    {SYS_semtimedop, .timeout = {TIMESPEC, .argument = 3}},
    {SYS_io_getevents, .rule = by_io_getevents, .timeout = {TIMESPEC, .argument = 4}},
    {IO_PGETEVENTS, .rule = by_io_getevents, .timeout = {TIMESPEC, .argument = 4}},
    {IO_URING_ENTER, .rule = by_io_uring_enter},

    /* It depends on the file. */
    {SYS_read, .rule = by_read},
    {SYS_readv, .rule = by_read},
    {SYS_preadv2, .rule = by_read},
    {SYS_recvfrom, .rule = by_recvfrom},
    {SYS_recvmsg, .rule = by_recvmsg},
    {SYS_recvmmsg, .rule = by_recvmmsg},
    {SYS_accept, .rule = by_accept},
    {SYS_accept4, .rule = by_accept},
    {SYS_connect, .rule = by_connect},
    {SYS_write, .rule = by_write},
    {SYS_writev, .rule = by_writev},
    {SYS_pwritev2, .rule = by_writev},
    {SYS_sendto, .rule = by_sendto},
    {SYS_sendmsg, .rule = by_sendmsg},

    /* They return what they have moved so far. */
    {SYS_sendmmsg, .effect = CUTS_SHORT},
    {SYS_sendfile, .effect = CUTS_SHORT},
    {SYS_splice, .effect = MAY_CHANGE}, /* these three return short in ordinary use too */
    {SYS_tee, .effect = MAY_CHANGE},
    {SYS_vmsplice, .effect = MAY_CHANGE},
};

static const struct wait *find_wait(int64_t number)
{
    for (size_t i = 0; i < sizeof waits / sizeof *waits; i++)
        if (waits[i].number == number)
            return &waits[i];
    return NULL;
}

enum effect effect_on(pid_t tid, const struct system_call *call)
{
    const struct wait *wait = find_wait(call->number);
    if (!wait)
        return MAY_CHANGE;
    enum effect effect = wait->rule ? wait->rule(tid, call->arguments) : wait->effect;
    bool takes_descriptor = wait->rule != by_io_getevents;
    return effect == CUTS_SHORT && takes_descriptor && is_nonblocking(tid, call->arguments[0]) ? MAY_CHANGE : effect;
}

static bool counts_from_now(const struct system_call *call)
{
    if (call->number == SYS_futex)
        return ((int)call->arguments[1] & FUTEX_CMD_MASK) == FUTEX_WAIT;
    if (call->number == SYS_clock_nanosleep) {
        clockid_t clock = call->arguments[0];
        bool of_wall_time = clock == CLOCK_REALTIME || clock == CLOCK_MONOTONIC || clock == CLOCK_BOOTTIME;
        return of_wall_time && !(call->arguments[1] & TIMER_ABSTIME);
    }
    return true;
}

struct timeout timeout_of(const struct system_call *call)
{
    const struct wait *wait = find_wait(call->number);
    return wait && counts_from_now(call) ? wait->timeout : (struct timeout){.form = NO_TIMEOUT};
}

/* close has given up the descriptor, whatever it returns. */
bool can_repeat(const struct system_call *call) { return call->number >= 0 && call->number != SYS_close; }
