/* A real-time thread may hold the CPU for ever. The helper would wait there with the target stopped, and could not
 * even be killed. So a second thread fetches it back if it has not arrived in time. */
#include "cpus.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define LONGEST_STAY_NANOSECONDS 3000000 /* a move takes tens of microseconds */

static cpu_set_t allowed;
static int alarm_clock;

static void *fetch_back(void *unused)
{
    for (uint64_t rings; read(alarm_clock, &rings, sizeof rings) > 0;)
        sched_setaffinity(getpid(), sizeof allowed, &allowed);
    return unused;
}

static bool start_fetcher(void)
{
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || (alarm_clock = timerfd_create(CLOCK_MONOTONIC, 0)) < 0)
        return false;
    sigset_t all, before; /* every signal is for the main thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&(pthread_t){0}, NULL, fetch_back, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

/* It keeps ringing, in case the first ring comes before the move. */
static bool set_alarm_clock(long nanoseconds)
{
    struct timespec time = {.tv_nsec = nanoseconds};
    return timerfd_settime(alarm_clock, 0, &(struct itimerspec){time, time}, NULL) == 0;
}

bool hold_to_cpu(int cpu)
{
    static bool has_fetcher;
    if (!(has_fetcher = has_fetcher || start_fetcher()))
        return false;
    cpu_set_t there;
    CPU_ZERO(&there);
    CPU_SET(cpu, &there);
    if (set_alarm_clock(LONGEST_STAY_NANOSECONDS) && sched_setaffinity(0, sizeof there, &there) == 0 &&
        sched_getcpu() == cpu)
        return true;
    allow_all_cpus();
    return false;
}

void allow_all_cpus(void)
{
    sched_setaffinity(0, sizeof allowed, &allowed);
    set_alarm_clock(0);
}
