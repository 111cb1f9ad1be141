/* Makes the kernel itself send SIGCONT to a held command when the guard dies, however that happens. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Call it before the probes are placed, and again after. False if it failed. */
bool arm_wake(pid_t command);

/* Sends SIGCONT now. It reaches the process that had the pid when it was armed, and no other. */
void wake_command(void);

void disarm_wake(void);
