/* When one end of a pipe is closed, the kernel signals whoever owns the other end. Both ends are the guard's
 * here, and both are owned by the command, so whichever goes first wakes it.
 *
 * The signal must come after the probes are gone, or one could stop the command again. A dying process's files
 * are released in the order of their numbers, upward or downward by the kernel's version. So there are two
 * pipes, one opened before the probes and one after. */
#include "wake.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#define MOST_ENDS 4

static int ends[MOST_ENDS], end_count;

bool arm_wake(pid_t command)
{
    if (end_count == MOST_ENDS || pipe(&ends[end_count]) != 0)
        return false;
    for (int i = 0; i < 2; i++) {
        int end = ends[end_count++];
        if (fcntl(end, F_SETOWN, command) || fcntl(end, F_SETSIG, SIGCONT) || fcntl(end, F_SETFL, O_ASYNC))
            return false;
    }
    return true;
}

void wake_command(void)
{
    while (end_count)
        close(ends[--end_count]);
}

void disarm_wake(void)
{
    for (int i = 0; i < end_count; i++)
        fcntl(ends[i], F_SETFL, 0);
}
