/* The operation `registers`: reads the registers of each thread, stopping one at a time. */
#pragma once

#include <stdio.h>

/* Prints "thread TID STACK_POINTER THREAD_POINTER WORD..." for each. */
void capture_registers(long patience, FILE *output);
