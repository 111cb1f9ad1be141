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

/* The thread must be stopped. */
enum permission ask_sandbox(pid_t tid, int seccomp_mode, int number, const uint64_t arguments[6]);
