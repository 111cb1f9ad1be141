#include "confine.h"

#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#define NOBODY 65534
#define FIRST_TO_BE_KILLED "1000" /* by the OOM killer, so that the target is not */

static void set_timer(int which, double seconds)
{
    long microseconds = seconds * 1e6 + 0.5;
    setitimer(which, &(struct itimerval){.it_value = {microseconds / 1000000, microseconds % 1000000}}, NULL);
}

void limit_cpu(double seconds) { set_timer(ITIMER_PROF, seconds); }

/* It cannot if it is not root, or root of a namespace with no other user. */
static bool become_nobody(void) { return setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0; }

void confine(pid_t parent, double seconds, size_t memory_bytes, bool keeps_user)
{
    FILE *score = fopen("/proc/self/oom_score_adj", "w");
    if (score) {
        fputs(FIRST_TO_BE_KILLED, score);
        fclose(score);
    }
    setrlimit(RLIMIT_DATA, &(struct rlimit){memory_bytes, memory_bytes}); /* fails if it is lower already */
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (!keeps_user)
        become_nobody();
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* last, since a change of user clears it */
    if (getppid() != parent)
        _exit(1);
    sigset_t none;
    sigemptyset(&none);
    signal(SIGALRM, SIG_DFL);
    signal(SIGPROF, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    set_timer(ITIMER_REAL, seconds);
}
