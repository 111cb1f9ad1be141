/* The scheduler notes in se.exec_start when each thread last ran, by the clock of the CPU that it ran on. Those
 * clocks differ, as each leaves out the time that its CPU spent in interrupts or lost to a hypervisor. So the
 * helper goes to that CPU and reads its own note there. What the clock left out during the sleep makes the sleep
 * seem shorter, so a wait that is timed by this never ends early. The scheduler wipes the note when it moves a
 * thread to another CPU, and since Linux 6.12 it may do that to one that has just fallen asleep. */
#include "sleeping.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "clock.h"
#include "cpus.h"
#include "tasks.h"

/* The kernel prints it in milliseconds. Gives 0 for text that lacks it. */
static long last_ran(const char *scheduler_text)
{
    return atof(text_after(text_after(scheduler_text, "\nse.exec_start"), ":")) * MILLISECOND;
}

static long own_note(void)
{
    char text[512] = {0}; /* it is in the third line */
    struct timespec unused;
    int file = open("/proc/thread-self/sched", O_RDONLY);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &unused); /* has the scheduler bring the note up to date */
    bool got = read(file, text, sizeof text - 1) > 0;
    close(file);
    return got ? last_ran(text) : 0;
}

/* Gives whether it could be measured. */
static bool measure_lag(int cpu, long *lag)
{
    if (!hold_to_cpu(cpu))
        return false;
    long note = own_note();
    *lag = now() - note;
    bool stayed = sched_getcpu() == cpu;
    allow_all_cpus();
    return note && stayed;
}

struct sleep read_sleep(pid_t tid, int cpu)
{
    static long lags[CPU_SETSIZE];
    static enum { UNTRIED, MEASURED, OUT_OF_REACH } visits[CPU_SETSIZE];
    if (cpu < CPU_SETSIZE && visits[cpu] == UNTRIED)
        visits[cpu] = measure_lag(cpu, &lags[cpu]) ? MEASURED : OUT_OF_REACH;
    if (cpu >= CPU_SETSIZE || visits[cpu] != MEASURED)
        return (struct sleep){0};
    const char *text = read_thread_file(tid, "sched");
    long note = last_ran(text), switches = atol(text_after(text_after(text, "\nnr_voluntary_switches"), ":"));
    return (struct sleep){note ? note + lags[cpu] : 0, switches};
}
