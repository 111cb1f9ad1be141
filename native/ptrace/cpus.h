/* Moves the helper to a CPU. With its priority, it displaces any ordinary thread that runs there. */
#pragma once

#include <stdbool.h>

/* False if the helper's cpuset forbids it, or a real-time thread holds it. */
bool hold_to_cpu(int cpu);
/* The helper stays where it is until it next sleeps, but can no longer be trapped there. */
void allow_all_cpus(void);
