/* Finds out what a thread's seccomp filters would say to a system call, without making it. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* An argument whose value is not known beforehand. tracer/target/inject.py uses the same number. */
#define ANY_VALUE 0x8badf00d8badf00dull

enum permission {
    ALLOWED,          /* surely, whatever the ANY_VALUE arguments are */
    MAY_BE_FORBIDDEN,
    FILTERS_HIDDEN,   /* the kernel shows them only to a CAP_SYS_ADMIN that has no filter of its own */
};

/* As tracer/target/inject.py packs it. */
struct planned_call {
    uint64_t number, arguments[6];
};

/* For both, the thread must be stopped. The first fails unless the call is ALLOWED. */
void require_allowed(pid_t tid, int seccomp_mode, const struct planned_call *call);
enum permission ask_sandbox(pid_t tid, int seccomp_mode, int number, const uint64_t arguments[6]);
