/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads fields of the kernel's own structures, whose layout differs from kernel to kernel.
 *
 * A program declares only the fields that it reads, in structures marked RELOCATED. libbpf looks up where they
 * really lie in the kernel's BTF as it loads the program. It ignores three underscores and what follows in a
 * structure's name, so that several forms of one can be declared. */
#pragma once

#include "kernel.h"

#define RELOCATED __attribute__((preserve_access_index))

enum { FIELD_BYTES = 1, FIELD_EXISTS = 2, TYPE_BYTES = 1 };
#define HAS(type, field) __builtin_preserve_field_info(((struct type *)0)->field, FIELD_EXISTS)
#define SIZE_OF(type) __builtin_preserve_type_info(*(struct type *)0, TYPE_BYTES)
#define ADDRESS(type, object, field) ((u64) & ((struct type *)(object))->field)
/* A number or pointer of any width. Zero if it cannot be read. */
#define FIELD(type, object, field) \
    kernel_number(ADDRESS(type, object, field), __builtin_preserve_field_info(((struct type *)0)->field, FIELD_BYTES))

INLINE u64 kernel_number(u64 address, u32 bytes)
{
    u64 number = 0;
    read_kernel(&number, bytes, address);
    return number;
}
