/* A system call, as x86-64 passes it. */
#pragma once

#include <stdint.h>
#include <sys/user.h>

/* What the kernel leaves in rax of an interrupted system call that it means to restart. */
enum { ERESTARTSYS = 512, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK = 516 };

struct system_call {
    int64_t number; /* negative outside any */
    uint64_t arguments[6];
    uint64_t stack_pointer, return_address;
};

static inline struct system_call call_in(const struct user_regs_struct *r)
{
    return (struct system_call){r->orig_rax, {r->rdi, r->rsi, r->rdx, r->r10, r->r8, r->r9}, r->rsp, r->rip};
}

static inline void put_call(struct user_regs_struct *r, const struct system_call *call)
{
    const uint64_t *arguments = call->arguments;
    r->orig_rax = call->number;
    r->rdi = arguments[0], r->rsi = arguments[1], r->rdx = arguments[2];
    r->r10 = arguments[3], r->r8 = arguments[4], r->r9 = arguments[5];
    r->rsp = call->stack_pointer;
    r->rip = call->return_address;
}
