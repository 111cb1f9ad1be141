#include "sighting.h"

#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "cpus.h"
#include "facts.h"
#include "tasks.h"
#include "timeouts.h"

/* False if the thread is running. */
static bool parse_call(const char *text, struct system_call *call)
{
    uint64_t *words = call->arguments;
    int count = sscanf(text, "%ld %lx %lx %lx %lx %lx %lx %lx %lx", &call->number, &words[0], &words[1], &words[2],
                       &words[3], &words[4], &words[5], &call->stack_pointer, &call->return_address);
    if (count == 3) /* it sleeps outside any call, as in a page fault */
        *call = (struct system_call){-1, .stack_pointer = words[0], .return_address = words[1]};
    return count >= 3;
}

static bool read_call(pid_t tid, struct system_call *call) { return parse_call(read_thread_file(tid, "syscall"), call); }

bool is_as_harmless(const struct sighting *before, int call_file)
{
    char text[256] = {0}; /* nine numbers */
    struct system_call call;
    return before->state == ASLEEP && before->effect == NONE && !before->sleep.since &&
           pread(call_file, text, sizeof text - 1, 0) > 0 && parse_call(text, &call) &&
           memcmp(&call, &before->call, sizeof call) == 0;
}

/* /proc shows nothing of a running thread, but BPF shows the call that it is in, or that it made last. That is out
 * of date at once, unless the thread is kept from running. So for a close look the helper takes its CPU. The
 * thread then stays where it was seen until the helper sleeps, which is after it has been told to stop. */
static enum effect effect_on_running(pid_t tid, struct task task, bool closely)
{
    if (closely && facts_of(tid)) {
        if (!task.is_real_time && hold_to_cpu(task.cpu))
            allow_all_cpus();
        refresh_facts(tid);
    }
    const struct thread_facts *facts = facts_of(tid);
    return facts && effect_on(tid, &facts->last_call) == CUTS_SHORT ? CUTS_SHORT : NONE;
}

/* Adds what the call's timeout means for a stop. Whether a sandbox allows restart_syscall can be found out only
 * after the stop, so the start of the wait must be known by then. Nearly all do allow it, so a call that cannot be
 * shortened is still stopped, unless a filter of our own will hide the answer. */
static void consider_timeout(struct sighting *sighting, pid_t tid, int cpu, int seccomp_mode)
{
    struct timeout timeout = timeout_of(&sighting->call);
    bool forgotten = timeout.form == MILLISECONDS || timeout.form == TIMESPEC;
    if (!forgotten || (timeout.kept_by_kernel && !seccomp_mode) || deadline_of(&sighting->call, 1) == NO_DEADLINE)
        return;
    sighting->sleep = read_sleep(tid, cpu);
    bool is_ours_to_keep = !timeout.kept_by_kernel || prctl(PR_GET_SECCOMP) > 0;
    bool is_known = sighting->sleep.since || carries_deadline(&sighting->call);
    if (!is_known || (is_ours_to_keep && !can_shorten(&sighting->call)))
        sighting->effect = RESTARTS_TIMEOUT;
}

struct sighting look_at(pid_t tid, int seccomp_mode, bool closely)
{
    struct sighting sighting = {.state = AWAKE};
    struct task task = read_task(tid);
    if (task.state == EXITED || task.is_io_worker)
        return (struct sighting){.state = NO_THREAD};
    if (task.state == 'T' || task.state == 't')
        return sighting;
    if (!read_call(tid, &sighting.call))
        return (struct sighting){.state = AWAKE, .effect = effect_on_running(tid, task, closely)};
    if (!sighting.call.return_address)
        return (struct sighting){.state = NO_THREAD};
    sighting.state = ASLEEP;
    /* One that waits for a disk would not stop until that has answered. */
    sighting.effect = task.state == 'D' || target_is_frozen() ? MAY_CHANGE : effect_on(tid, &sighting.call);
    if (sighting.effect != NONE)
        return sighting;
    consider_timeout(&sighting, tid, task.cpu, seccomp_mode);
    /* The sleep must be the one in this call, on this CPU. If the thread has run meanwhile, its wait is new. */
    struct system_call again;
    if (sighting.sleep.since && (!read_call(tid, &again) || memcmp(&again, &sighting.call, sizeof again) != 0 ||
                                 read_task(tid).cpu != task.cpu))
        sighting.sleep.since = 0;
    return sighting;
}
