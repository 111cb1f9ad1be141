#include "resume.h"

#include <errno.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

#include "clock.h"
#include "sandbox.h"
#include "tasks.h"
#include "timeouts.h"

/* If the thread is still in the sleep in which it was seen, then the stop is its only switch since. Any other wait
 * began a moment ago. */
static long when_wait_began(pid_t tid, const struct system_call *call, const struct sighting *before)
{
    bool same = before->sleep.since && memcmp(call, &before->call, sizeof *call) == 0 &&
                read_status(tid).switches <= before->sleep.switches + 1;
    return same ? before->sleep.since : now();
}

void keep_deadline(pid_t tid, int seccomp_mode, struct user_regs_struct *registers, long deadline)
{
    struct system_call call = call_in(registers);
    shorten(&call, deadline);
    if (ask_sandbox(tid, seccomp_mode, call.number, call.arguments) != MAY_BE_FORBIDDEN)
        put_call(registers, &call);
    ptrace(PTRACE_SETREGS, tid, 0, registers);
}

long hide_interruption(pid_t tid, int seccomp_mode, struct user_regs_struct *registers, const struct sighting *before)
{
    struct system_call call = call_in(registers);
    long result = registers->rax;
    if (call.number < 0)
        return NO_DEADLINE;
    bool would_fail = result == -EINTR && can_repeat(&call);
    bool would_be_punished = result == -ERESTART_RESTARTBLOCK && call.number != SYS_restart_syscall &&
                             ask_sandbox(tid, seccomp_mode, SYS_restart_syscall, call.arguments) != ALLOWED;
    if (would_fail || would_be_punished) {
        /* The kernel now makes the call again, unless a signal handler runs first: then EINTR is right. */
        registers->rax = -ERESTARTNOHAND;
        ptrace(PTRACE_SETREGS, tid, 0, registers);
    }
    if ((long)registers->rax != -ERESTARTNOHAND || !can_shorten(&call))
        return NO_DEADLINE;
    long deadline = deadline_of(&call, when_wait_began(tid, &call, before));
    if (deadline != NO_DEADLINE)
        keep_deadline(tid, seccomp_mode, registers, deadline);
    return deadline;
}
