/* What a stop does to the system call that a thread waits in. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>
#include <sys/user.h>

/* What the kernel leaves in rax of an interrupted system call that it means to restart. */
enum { ERESTARTSYS = 512, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK = 516 };

void hide_interruption(pid_t tid, int seccomp_mode, struct user_regs_struct *registers);
/* A stop would make such a write return short, and nothing could hide that. */
bool waits_in_long_write(pid_t tid);
