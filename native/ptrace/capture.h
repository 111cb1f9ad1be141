/* The operation `registers`: reads the registers of each thread, stopping one at a time. */
#pragma once

#include <stdio.h>

/* `request` is a sorted file of the ids of threads to pass over. For each other, this prints
 * "thread TID RSP FS_BASE RIP RBP WORD...", or "spared TID" if a stop might harm it. */
void capture_registers(int request, long patience, FILE *output);
