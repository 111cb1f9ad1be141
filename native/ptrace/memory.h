/* The target's memory. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* `file` is an open /proc/PID/mem, which stays bound to one address space. */
void use_memory(int file);
/* Fails if the target has exited or replaced itself. */
void require_same_address_space(void);

/* Gives the number of bytes that could be read. */
size_t read_some_memory(uint64_t address, void *data, size_t bytes);
bool read_memory(uint64_t address, void *data, size_t bytes);
/* Writes whole words, also to read-only pages. `stopped` is any thread that the helper holds, or 0. */
bool write_memory(pid_t stopped, uint64_t address, const uint64_t *words, size_t count);
