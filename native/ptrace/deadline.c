#include "deadline.h"

#include <signal.h>
#include <stdbool.h>
#include <time.h>

#include "failure.h"

void renew_deadline(void)
{
    static timer_t timer;
    static bool created;
    /* SIGKILL works even if the helper has been stopped. */
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec deadline = {.it_value.tv_sec = DEADLINE_SECONDS};
    created = created || timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
    must(created && timer_settime(timer, 0, &deadline, NULL) == 0, "deadline");
}
