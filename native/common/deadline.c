#include "deadline.h"

#include <signal.h>
#include <time.h>

bool set_deadline(int seconds)
{
    static timer_t timer;
    static bool created;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    created = created || timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
    return created && timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = seconds}, NULL) == 0;
}
