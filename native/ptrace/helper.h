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
    enum { RUNNING, INTERRUPTED, STOPPED, GONE } phase;
    struct user_regs_struct registers;
};

/* ---- main.c ---- */

extern int target_memory;
/* Lets the target go, prints "failed WHAT ERRNO" and exits. */
_Noreturn void fail(const char *what, int error);

/* ---- tasks.c ---- */

struct listing {
    pid_t *tids; /* from malloc */
    size_t count;
    bool whole;
};
struct listing list_threads(pid_t pid);
/* Empty if the thread is gone, and valid until the next call. */
const char *read_thread_file(pid_t tid, const char *name);
#define EXITED 'X'
/* Updates the thread's seccomp mode, and gives the letter of its state. */
char read_status(struct thread *thread);

/* ---- threads.c; times are in microseconds ---- */

extern struct thread *threads;
extern size_t thread_count;
extern long longest_pause;

void stop_threads(pid_t pid, long patience);
/* Makes it threads[0]. False if it has exited. */
bool stop_one_thread(pid_t tid, long patience);
void release_threads(void);
/* Waits for a resumed thread. Gives the signal, with the ptrace event in the next byte. */
int next_stop(pid_t tid);

bool peek(pid_t tid, uint64_t address, uint64_t *word);
bool poke(pid_t tid, uint64_t address, uint64_t word);

/* ---- calls.c ---- */

void hide_interruption(struct thread *thread);
/* A stop would make such a write return short, and nothing could hide that. */
bool waits_in_long_write(pid_t tid);

/* ---- sandbox.c ---- */

#define ANY_VALUE 0x8badf00d8badf00dull
/* Whether the thread's seccomp filters surely allow this call, whatever the ANY_VALUE arguments are. */
bool sandbox_allows(const struct thread *thread, int number, const uint64_t arguments[6]);

/* ---- inject.c ---- */

uint64_t map_gate(uint64_t spare_code, int image);
