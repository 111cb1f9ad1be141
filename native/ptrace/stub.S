/* The end of the stub, which is the code that inject.c has a thread of the target run.
 *
 * It is reached only if the helper has died. It gives the thread back its signal mask and every register that
 * the stub's system calls may have changed, and returns it to where it was. It uses no stack and changes no flag. */
#include <sys/syscall.h>

    .section .rodata
    .globl way_out, way_out_saved
    .hidden way_out, way_out_saved
    .balign 8
way_out:
    mov $SYS_rt_sigprocmask, %eax
    mov $2, %edi        /* SIG_SETMASK */
    lea .Lsaved(%rip), %rsi
    mov $0, %edx
    mov $8, %r10d       /* the size of the mask */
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
    mov 80(%rsi), %r12
    mov 88(%rsi), %r13
    mov 96(%rsi), %rsi
    notrack jmp *.Lsaved + 104(%rip)

    .org way_out + 88
way_out_saved:
.Lsaved:
    .zero 112           /* struct saved of inject.c */

    .section .note.GNU-stack, "", @progbits
