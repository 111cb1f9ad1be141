/* Maps the gate, by leading one stopped thread through stub.S. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "helper.h"
#include "shared.h"

#define STUB_WORDS_AT_MOST 48
#define GET_RSEQ_CONFIGURATION 0x420f
#define GET_SYSCALL_USER_DISPATCH_CONFIG 0x4211
#define SEAL_BYTES 8

extern const char stub_code[], stub_saved[], stub_end[];

struct saved {
    uint64_t signal_mask, rax, rbx, rcx, rdx, rdi, r8, r9, r10, r11, rsi, rip;
};

enum { RESERVE, WIPE_ON_FORK, CREATE_FILE, MAP_CODE, CLOSE_FILE, UNMAP, RESTORE_MASK, STEPS };

#define ANY ANY_VALUE
static const struct {
    const char *name;
    int number;
    uint64_t arguments[6];
} steps[STEPS] = {
    {"mmap", SYS_mmap, {0, GATE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0}},
    {"madvise", SYS_madvise, {ANY, GATE_BYTES - GATE_STATE_OFFSET, MADV_WIPEONFORK, ANY, ANY, ANY}},
    {"memfd_create", SYS_memfd_create, {ANY, MFD_CLOEXEC, ANY, ANY, ANY, ANY}},
    {"mmap", SYS_mmap, {ANY, GATE_CODE_BYTES, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, ANY, 0}},
    {"close", SYS_close, {ANY, ANY, ANY, ANY, ANY, ANY}},
    {"munmap", SYS_munmap, {ANY, GATE_BYTES, ANY, ANY, ANY, ANY}},
    {"rt_sigprocmask", SYS_rt_sigprocmask, {SIG_SETMASK, ANY, 0, 8, ANY, ANY}},
};

static void must(bool done, const char *what)
{
    if (!done)
        fail(what, errno);
}

/* One that is in a system call is in no restartable sequence. */
static struct thread *choose_thread(void)
{
    for (size_t i = 0; i < thread_count; i++)
        if ((long)threads[i].registers.orig_rax >= 0)
            return &threads[i];
    return &threads[0];
}

/* The kernel aborts an interrupted restartable sequence on the way back to it. The stub would hide it. */
static void abort_rseq(struct thread *thread)
{
    struct {
        uint64_t area;
        uint32_t size, signature, flags, padding;
    } rseq = {0};
    uint64_t section, start, length, abort_to;
    if (ptrace(GET_RSEQ_CONFIGURATION, thread->tid, sizeof rseq, &rseq) > 0 && rseq.area &&
        peek(thread->tid, rseq.area + 8, &section) && section && peek(thread->tid, section + 8, &start) &&
        peek(thread->tid, section + 16, &length) && peek(thread->tid, section + 24, &abort_to) &&
        thread->registers.rip - start < length)
        thread->registers.rip = abort_to;
}

/* What the stub restores. It cannot leave the restart of a system call to the kernel. */
static struct saved way_back(struct user_regs_struct r, uint64_t signal_mask)
{
    long result = r.rax;
    bool in_call = (long)r.orig_rax >= 0;
    bool resumed = result == -ERESTART_RESTARTBLOCK;
    if (in_call && (resumed || (result <= -ERESTARTSYS && result >= -ERESTARTNOHAND))) {
        r.rax = resumed ? SYS_restart_syscall : r.orig_rax;
        r.rip -= 2;
    }
    return (struct saved){signal_mask, r.rax, r.rbx, r.rcx, r.rdx, r.rdi, r.r8, r.r9, r.r10, r.r11, r.rsi, r.rip};
}

static void run_to_system_call_stop(pid_t tid)
{
    for (int signal = 0;;) {
        must(ptrace(PTRACE_SYSCALL, tid, 0, signal) == 0, "resume");
        int status = next_stop(tid);
        if (status == (SIGTRAP | 0x80))
            return;
        signal = status >> 8 ? 0 : status; /* SIGSTOP cannot be blocked; it takes effect when we leave */
    }
}

static long make_next_call(pid_t tid)
{
    struct user_regs_struct registers;
    run_to_system_call_stop(tid);
    run_to_system_call_stop(tid);
    must(ptrace(PTRACE_GETREGS, tid, 0, &registers) == 0, "registers");
    return registers.rax;
}

/* Gives the open file, or an error. Its first word stays zero for as long as the stub might unmap it. */
static long fill(pid_t tid, long descriptor, const char *code)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%ld", tid, descriptor);
    int file = open(path, O_WRONLY);
    if (file < 0)
        return -errno;
    errno = ENOSPC;
    ssize_t rest = GATE_CODE_BYTES - SEAL_BYTES;
    return pwrite(file, code + SEAL_BYTES, rest, SEAL_BYTES) == rest ? file : -errno;
}

static void check_sandbox(struct thread *thread)
{
    read_status(thread); /* it may have gained a filter on its way to the stop */
    for (int step = 0; step < STEPS; step++)
        if (!sandbox_allows(thread, steps[step].number, steps[step].arguments))
            fail("sandbox", steps[step].number);
    uint64_t dispatch[4] = {0}; /* the mode comes first */
    if (ptrace(GET_SYSCALL_USER_DISPATCH_CONFIG, thread->tid, sizeof dispatch, dispatch) == 0 && dispatch[0])
        fail("dispatch", EPERM);
}

uint64_t map_gate(uint64_t spare_code, int image)
{
    static char code[GATE_CODE_BYTES];
    must(pread(image, code, sizeof code, 0) == sizeof code, "image");

    size_t size = stub_end - stub_code;
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].registers.rip - spare_code < size)
            fail("stub", EAGAIN); /* still on its way out of a dead helper's */
    struct thread *thread = choose_thread();
    pid_t tid = thread->tid;
    check_sandbox(thread);
    abort_rseq(thread);

    uint64_t mask, all_signals = ~0ull, stub[STUB_WORDS_AT_MOST], displaced[STUB_WORDS_AT_MOST];
    must(ptrace(PTRACE_GETSIGMASK, tid, sizeof mask, &mask) == 0, "mask");
    struct saved saved = way_back(thread->registers, mask);
    memcpy(stub, stub_code, size);
    memcpy((char *)stub + (stub_saved - stub_code), &saved, sizeof saved);
    for (size_t i = 0; i < size / 8; i++)
        must(peek(tid, spare_code + 8 * i, &displaced[i]) && poke(tid, spare_code + 8 * i, stub[i]), "write");

    /* Signals are blocked only while the thread is in the stub, which would unblock them. */
    struct user_regs_struct entry = thread->registers;
    entry.rip = spare_code;
    entry.orig_rax = -1;
    must(ptrace(PTRACE_SETREGS, tid, 0, &entry) == 0, "registers");
    must(ptrace(PTRACE_SETSIGMASK, tid, sizeof mask, &all_signals) == 0, "mask");

    uint64_t gate = 0;
    int failed_step = 0, error = 0, file = -1;
    for (int step = RESERVE; step <= (error ? UNMAP : CLOSE_FILE); step++) {
        long result = make_next_call(tid);
        if (step == RESERVE)
            gate = result;
        if (step == CREATE_FILE && result >= 0)
            result = file = fill(tid, result, code);
        if (result < 0 && !error) {
            failed_step = step;
            error = -result;
        }
    }

    /* Only from this kind of stop is the kernel sure to restart the thread's own system call. */
    must(ptrace(PTRACE_INTERRUPT, tid, 0, 0) == 0 && ptrace(PTRACE_CONT, tid, 0, 0) == 0, "resume");
    must(next_stop(tid) >> 8 == PTRACE_EVENT_STOP, "resume");
    must(ptrace(PTRACE_SETSIGMASK, tid, sizeof mask, &mask) == 0, "mask");
    must(ptrace(PTRACE_SETREGS, tid, 0, &thread->registers) == 0, "registers");
    must(error || pwrite(file, code, SEAL_BYTES, 0) == SEAL_BYTES, "seal");
    for (size_t i = 0; i < size / 8; i++)
        poke(tid, spare_code + 8 * i, displaced[i]);
    if (error)
        fail(steps[failed_step].name, error);
    return gate;
}
