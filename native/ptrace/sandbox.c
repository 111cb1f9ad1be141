/* A seccomp filter is a classic BPF program. It is run here on words that are either known or not; where a
 * jump depends on an unknown word, both ways are followed. */
#include "sandbox.h"

#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/ptrace.h>

#include "failure.h"

/* Following both ways can take exponential time. A filter that needs more steps counts as forbidding. */
#define MOST_STEPS 100000

struct word {
    uint32_t value;
    bool known;
};

struct machine {
    struct word a, x, memory[BPF_MEMWORDS];
    long at;
};

static struct sock_filter program[BPF_MAXINSNS];
static long length, fuel;
static struct word call[sizeof(struct seccomp_data) / 4];

static struct word known(uint32_t value) { return (struct word){value, true}; }

static struct word calculate(int operation, struct word left, struct word right)
{
    uint32_t a = left.value, b = right.value;
    if (!left.known || !right.known)
        return (struct word){0};
    switch (operation) {
    case BPF_ADD: return known(a + b);
    case BPF_SUB: return known(a - b);
    case BPF_MUL: return known(a * b);
    case BPF_AND: return known(a & b);
    case BPF_OR: return known(a | b);
    case BPF_XOR: return known(a ^ b);
    case BPF_LSH: return known(a << (b & 31));
    case BPF_RSH: return known(a >> (b & 31));
    default: return (struct word){0};
    }
}

static struct word load(const struct machine *machine, struct sock_filter step)
{
    switch (BPF_MODE(step.code)) {
    case BPF_IMM: return known(step.k);
    case BPF_MEM: return machine->memory[step.k % BPF_MEMWORDS];
    case BPF_ABS: return step.k < sizeof(struct seccomp_data) ? call[step.k / 4] : (struct word){0};
    default: return (struct word){0};
    }
}

static bool holds(int test, uint32_t a, uint32_t b)
{
    return test == BPF_JEQ ? a == b : test == BPF_JGT ? a > b : test == BPF_JGE ? a >= b : (a & b) != 0;
}

/* Where a jump depends on an unknown value, both ways must allow the call. */
static bool allows(struct machine machine)
{
    while (machine.at < length && fuel-- > 0) {
        struct sock_filter step = program[machine.at++];
        struct word operand = BPF_SRC(step.code) == BPF_X ? machine.x : known(step.k);
        switch (BPF_CLASS(step.code)) {
        case BPF_LD: machine.a = load(&machine, step); break;
        case BPF_LDX: machine.x = load(&machine, step); break;
        case BPF_ST: machine.memory[step.k % BPF_MEMWORDS] = machine.a; break;
        case BPF_STX: machine.memory[step.k % BPF_MEMWORDS] = machine.x; break;
        case BPF_ALU:
            if (BPF_OP(step.code) == BPF_DIV && !(operand.known && operand.value))
                return false; /* a division by zero kills */
            machine.a = calculate(BPF_OP(step.code), machine.a, operand);
            break;
        case BPF_MISC:
            if (BPF_MISCOP(step.code) == BPF_TAX)
                machine.x = machine.a;
            else
                machine.a = machine.x;
            break;
        case BPF_JMP:
            if (BPF_OP(step.code) == BPF_JA) {
                machine.at += step.k;
            } else if (machine.a.known && operand.known) {
                machine.at += holds(BPF_OP(step.code), machine.a.value, operand.value) ? step.jt : step.jf;
            } else {
                struct machine other = machine;
                other.at += step.jt;
                if (!allows(other))
                    return false;
                machine.at += step.jf;
            }
            break;
        case BPF_RET: {
            struct word verdict = BPF_RVAL(step.code) == BPF_A ? machine.a : known(step.k);
            uint32_t action = verdict.value & SECCOMP_RET_ACTION_FULL;
            return verdict.known && (action == SECCOMP_RET_ALLOW || action == SECCOMP_RET_LOG);
        }
        }
    }
    return false;
}

enum permission ask_sandbox(pid_t tid, int seccomp_mode, int number, const uint64_t arguments[6])
{
    if (seccomp_mode != SECCOMP_MODE_FILTER)
        return seccomp_mode == SECCOMP_MODE_DISABLED ? ALLOWED : MAY_BE_FORBIDDEN;
    call[offsetof(struct seccomp_data, nr) / 4] = known(number);
    call[offsetof(struct seccomp_data, arch) / 4] = known(AUDIT_ARCH_X86_64);
    struct word *half = &call[offsetof(struct seccomp_data, args) / 4];
    for (int i = 0; i < 6; i++) {
        *half++ = (struct word){(uint32_t)arguments[i], arguments[i] != ANY_VALUE};
        *half++ = (struct word){arguments[i] >> 32, arguments[i] != ANY_VALUE};
    }
    for (long index = 0;; index++) {
        length = ptrace(PTRACE_SECCOMP_GET_FILTER, tid, index, program);
        if (length < 0)
            return index > 0 && errno == ENOENT ? ALLOWED : FILTERS_HIDDEN;
        fuel = MOST_STEPS;
        if (!allows((struct machine){.a = known(0), .x = known(0)}))
            return MAY_BE_FORBIDDEN;
    }
}

void require_allowed(pid_t tid, int seccomp_mode, const struct planned_call *planned)
{
    enum permission permission = ask_sandbox(tid, seccomp_mode, planned->number, planned->arguments);
    if (permission != ALLOWED)
        fail(permission == FILTERS_HIDDEN ? "filters" : "sandbox", planned->number);
}
