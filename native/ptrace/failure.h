/* How the helper gives up. */
#pragma once

#include <stdbool.h>

/* `clean_up` runs before any failure is reported. It may itself fail. */
void before_failing(void (*clean_up)(void));
/* Prints "failed WHAT ERRNO" and exits. tracer/target/ptrace.py turns that into a sentence. */
_Noreturn void fail(const char *what, int error);
/* Fails with errno unless `done`. */
void must(bool done, const char *what);
