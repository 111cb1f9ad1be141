/* Prepares a stopped thread to go on with its system call as if it had never been stopped. */
#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include "sighting.h"

/* Call it as soon as the thread has stopped, so that the helper's death changes little. `before` is the last look
 * at the thread. Gives the deadline that the helper must keep, or NO_DEADLINE. */
long hide_interruption(pid_t tid, int seccomp_mode, struct user_regs_struct *registers, const struct sighting *before);
/* Takes the time since then off the timeout. */
void keep_deadline(pid_t tid, int seccomp_mode, struct user_regs_struct *registers, long deadline);
