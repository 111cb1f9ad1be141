/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What threads.bpf.c reports of a thread, to leaktop and to its ptrace helper.
 * tracer/target/kernel_threads.py mirrors it. */
#pragma once

#include "shared.h"

#define VECTOR_BYTES 2688 /* x86-64's XSAVE area, up to the last AVX-512 register */
#define GENERAL_REGISTERS 21

struct thread_summary {
    u64 pid, tid;
    u64 resting; /* it was on no CPU while it was read; if not, the registers are those of its last entry */
    u64 thread_pointer, rseq_area;
    /* If the first argument of its system call is a socket: */
    u64 socket_inode, socket_type, receive_timeout, send_timeout, low_water;
    u64 registers[GENERAL_REGISTERS]; /* the kernel's struct pt_regs */
};

struct thread_report {
    u8 vectors[VECTOR_BYTES]; /* zero past the last part that is in use; earlier ones may be stale */
    struct thread_summary summary;
};
