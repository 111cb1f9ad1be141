/* Runs in one thread of the target, from the padding behind a module's code.
 *
 * Left to itself, it maps the gate, unmaps it again and returns the thread to where it was, so the
 * helper can die at any point. A living helper takes the thread out before the munmap. A failed call
 * leaves an unaligned address or a negative descriptor, which the later calls refuse.
 * It uses no stack and changes no flag. inject.c lists the same calls for the seccomp check. */
#include <sys/syscall.h>

#include "shared.h"

    .section .rodata
    .globl stub_code, stub_saved, stub_end
    .hidden stub_code, stub_saved, stub_end
    .balign 8
stub_code:
    mov $SYS_mmap, %eax
    mov $0, %edi
    mov $GATE_BYTES, %esi
    mov $3, %edx        /* PROT_READ | PROT_WRITE */
    mov $0x4022, %r10d  /* MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE */
    mov $-1, %r8
    mov $0, %r9d
    syscall
    mov %rax, %rbx

    mov $SYS_madvise, %eax
    lea GATE_STATE_OFFSET(%rbx), %rdi
    mov $GATE_BYTES - GATE_STATE_OFFSET, %esi
    mov $18, %edx       /* MADV_WIPEONFORK */
    syscall

    mov $SYS_memfd_create, %eax
    lea .Lname(%rip), %rdi
    mov $1, %esi        /* MFD_CLOEXEC */
    syscall
    mov %rax, %r8

    mov $SYS_mmap, %eax
    mov %rbx, %rdi
    mov $GATE_CODE_BYTES, %esi
    mov $5, %edx        /* PROT_READ | PROT_EXEC */
    mov $0x12, %r10d    /* MAP_PRIVATE | MAP_FIXED */
    syscall

    mov $SYS_close, %eax
    mov %r8, %rdi
    syscall

    mov $SYS_munmap, %eax
    mov %rbx, %rdi
    mov $GATE_BYTES, %esi
    syscall

    mov $SYS_rt_sigprocmask, %eax
    mov $2, %edi        /* SIG_SETMASK */
    lea .Lsaved(%rip), %rsi
    mov $0, %edx
    mov $8, %r10d
    syscall

    mov 8(%rsi), %rax
    mov 16(%rsi), %rbx
    mov 24(%rsi), %rcx
    mov 32(%rsi), %rdx
    mov 40(%rsi), %rdi
    mov 48(%rsi), %r8
    mov 56(%rsi), %r9
    mov 64(%rsi), %r10
    mov 72(%rsi), %r11
    mov 80(%rsi), %rsi
    notrack jmp *.Lsaved + 88(%rip)

.Lname:
    .asciz "leaktop-gate"
    .org stub_code + 288 /* 384 bytes in all: the padding that tracer/target/ptrace.py looks for */
stub_saved:
.Lsaved:
    .zero 96            /* struct saved */
stub_end:

    .section .note.GNU-stack, "", @progbits
