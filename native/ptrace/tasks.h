/* What /proc says of the target's threads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/types.h>

/* `directory` is the target's open /proc/PID. Unlike a pid, it can never come to mean another process. */
void use_process(int directory);

struct listing {
    pid_t *tids; /* from malloc */
    size_t count;
    bool whole;
};
struct listing list_threads(void);
bool belongs_to_target(pid_t tid);
/* A file of the thread's, to be read again and again. -1 if descriptors are scarce. */
int keep_thread_file(pid_t tid, const char *name);

/* Empty if the thread is gone, and valid until the next call. */
const char *read_thread_file(pid_t tid, const char *name);
/* As open(2), for an entry of the thread's directory. */
int open_thread_file(pid_t tid, const char *name, int flags);
/* Follows a link such as fd/3 without asking the file's own file system, which may hang. */
bool stat_thread_file(pid_t tid, const char *name, struct statx *about);
/* What follows `label` in `text`, or an empty string. */
const char *text_after(const char *text, const char *label);

#define EXITED 'X'
struct task {
    char state; /* the letter that ps shows, or EXITED */
    int cpu;    /* the one that it last ran on */
    bool is_io_worker, is_real_time;
};
struct task read_task(pid_t tid);

struct status {
    int seccomp_mode;
    long switches; /* how often it has gone to sleep */
};
struct status read_status(pid_t tid);
