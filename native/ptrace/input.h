/* The files that leaktop hands to the helper. */
#pragma once

#include <stddef.h>

/* The whole file, from malloc. `bytes` may be NULL. */
void *read_input(int file, size_t *bytes);
