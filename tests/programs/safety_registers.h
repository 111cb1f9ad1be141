/* Fills every register, the flags and the red zone with known values, passes some time, and looks again. */
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

struct machine_state {
    uint64_t general[14]; /* rax rcx r11 rbx rdx rsi rdi rbp r8 r9 r10 r12 r13 r14 */
    uint64_t flags;
    uint64_t red_zone[16];
    uint64_t vectors[16][4];
};

/* Spins `spins` times, then makes the system call that the registers describe unless rax is 0. */
void hold_state(const struct machine_state *in, struct machine_state *out, uint64_t spins);
__asm__(".text\nhold_state:\n"
        ".irp r, rbx, rbp, r12, r13, r14, r15, rsi\n push %\\r\n.endr\n"
        "mov %rdx, %r15\n"
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vmovdqu 248+32*\\n(%rdi), %ymm\\n\n.endr\n"
        "pushq 112(%rdi)\n popfq\n"
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
        " mov 120+8*\\n(%rdi), %rax\n mov %rax, -8-8*\\n(%rsp)\n.endr\n"
        ".set at, 0\n.irp r, rax, rcx, r11, rbx, rdx, rsi, rax, rbp, r8, r9, r10, r12, r13, r14\n"
        " mov at(%rdi), %\\r\n .set at, at+8\n.endr\n"
        "mov (%rdi), %rax\n mov 48(%rdi), %rdi\n"
        "xchg %rcx, %r15\n 1: loop 1b\n" /* neither this nor what follows changes a flag */
        "mov %rax, %rcx\n jrcxz 2f\n syscall\n"
        "2: mov %r15, %rcx\n mov (%rsp), %r15\n"
        ".set at, 0\n.irp r, rax, rcx, r11, rbx, rdx, rsi, rdi, rbp, r8, r9, r10, r12, r13, r14\n"
        " mov %\\r, at(%r15)\n .set at, at+8\n.endr\n"
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
        " mov -8-8*\\n(%rsp), %rax\n mov %rax, 120+8*\\n(%r15)\n vmovdqu %ymm\\n, 248+32*\\n(%r15)\n.endr\n"
        "pushfq\n popq 112(%r15)\n cld\n vzeroupper\n"
        ".irp r, rsi, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n.endr\n ret");

static uint64_t next_random(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return *seed ^ *seed >> 29;
}

/* What changed, or NULL. With no `nap` it stays out of the kernel. */
static const char *check_registers(uint64_t *seed, uint64_t spins, const struct timespec *nap)
{
    enum { RAX = 0, R11 = 2, RSI = 5, RDI = 6, FLAGS = 0xcd5 /* arithmetic and direction */ };
    struct machine_state in, out;
    for (size_t i = 0; i < sizeof in / 8; i++)
        memcpy((char *)&in + 8 * i, &(uint64_t){next_random(seed)}, 8);
    in.flags &= FLAGS;
    in.general[RAX] = nap ? SYS_nanosleep : 0;
    if (nap) {
        in.general[RDI] = (uint64_t)nap;
        in.general[RSI] = 0;
    }
    hold_state(&in, &out, spins);
    if (nap) {
        in.general[RAX] = 0;
        in.general[R11] = out.general[R11]; /* a system call destroys it */
    }
    if (in.general[RAX] != out.general[RAX])
        return "the result of a sleep";
    if (memcmp(in.general, out.general, sizeof in.general))
        return "a register";
    if (in.flags != (out.flags & FLAGS))
        return "a flag";
    if (memcmp(in.red_zone, out.red_zone, sizeof in.red_zone))
        return "the red zone";
    return memcmp(in.vectors, out.vectors, sizeof in.vectors) ? "a vector register" : NULL;
}
