/* The operation `inject`: has one thread of the target make a short list of system calls. */
#pragma once

#include <stdio.h>

/* `request` is a file that tracer/target/inject.py has written. Prints "result VALUE" for each call, unless one
 * fails: then all is undone, and the failure is "call-INDEX". */
void inject_calls(int request, long patience, FILE *output);
