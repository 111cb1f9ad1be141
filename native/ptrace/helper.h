/* leaktop-ptrace does everything that needs the target stopped. It may be killed between any two
 * of its system calls: the kernel then lets the threads go, and they must be fit to run. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/ptrace.h>
#include <sys/types.h>
#include <sys/user.h>

/* What the kernel leaves in rax of an interrupted system call that it means to restart. */
enum { ERESTARTSYS = 512, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK = 516 };

struct thread {
    pid_t tid;
    int seccomp_mode;
    bool stopped;
    bool gone;
    struct user_regs_struct registers;
};

extern struct thread *threads;
extern size_t thread_count;

/* Lets the target go, prints "failed WHAT ERRNO" and exits. */
_Noreturn void fail(const char *what, int error);

void stop_threads(pid_t pid, long patience_microseconds);
void release_threads(void);
long pause_microseconds(void);
/* Waits for a resumed thread. Gives the signal, with the ptrace event in the next byte. */
int next_stop(pid_t tid);

bool peek(pid_t tid, uint64_t address, uint64_t *word);
bool poke(pid_t tid, uint64_t address, uint64_t word);

#define ANY_VALUE 0x8badf00d8badf00dull
/* Whether the thread's seccomp filters surely allow this call, whatever the ANY_VALUE arguments are. */
bool sandbox_allows(const struct thread *thread, int number, const uint64_t arguments[6]);

uint64_t map_gate(uint64_t spare_code, int image);
