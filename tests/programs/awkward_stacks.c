/* Leaks one block from each kind of stack that is hard to unwind. */
#include <alloca.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define SITE __attribute__((noipa)) void

void *volatile kept;

SITE leak(size_t size) { kept = malloc(size); }

SITE recurse(int depth, size_t size)
{
    if (depth)
        recurse(depth - 1, size);
    else
        leak(size);
    kept = NULL;
}

SITE handler(int signal) { leak(1003); kept = NULL; }
SITE interrupted(int signal) { raise(signal); kept = NULL; }

/* The CFA hangs on rbp, and the callee uses rbp for something else. */
SITE clobber_rbp(size_t size) { __asm__ volatile("xor %%ebp, %%ebp" : : : "rbp"); leak(size); kept = NULL; }
SITE with_alloca(size_t size) { kept = alloca(size); clobber_rbp(size); kept = NULL; }

SITE realigned(size_t size)
{
    _Alignas(64) char aligned[64];
    kept = aligned;
    kept = alloca(size);
    leak(size);
    kept = NULL;
}

void without_unwind_information(size_t size);
__asm__(".text\n.globl without_unwind_information\n.type without_unwind_information, @function\n"
        "without_unwind_information: push %rax; call leak; pop %rax; ret\n"
        ".size without_unwind_information, . - without_unwind_information");

int main(void)
{
    static char signal_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    setlinebuf(stdout);
    for (puts("ready"); getchar() != EOF; puts("done")) {
        recurse(200, 1001);
        recurse(400, 1002);
        interrupted(SIGUSR1);
        with_alloca(1004);
        realigned(1005);
        without_unwind_information(1006);
    }
}
