/* The calls are compiled into a stub, which is copied into padding behind a module's code. Left to itself, the
 * stub makes every call, then the calls that undo them, and returns the thread to where it was (stub.S). So the
 * helper can die at any point. A living helper follows the thread from call to call, and takes it out of the
 * stub before the undoing begins. */
#include "inject.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "facts.h"
#include "failure.h"
#include "input.h"
#include "memory.h"
#include "sandbox.h"
#include "system_call.h"
#include "tasks.h"
#include "threads.h"
#include "vacancy.h"

/* tracer/target/inject.py has the same figures. */
#define STUB_BYTES 640
#define WAY_OUT_BYTES 200
#define MOST_CALLS 12
#define NO_CALL UINT64_MAX

#define SEAL_BYTES 8
#define SYSCALL_INSTRUCTION_BYTES 2
#define SYSTEM_CALL_STOP (SIGTRAP | 0x80) /* as PTRACE_O_TRACESYSGOOD marks it */
#define RSEQ_CURRENT_SEQUENCE 8           /* the offset of rseq_cs in struct rseq */
/* Requests that the C library's headers may be too old to have. */
#define GET_RSEQ_CONFIGURATION 0x420f
#define GET_SYSCALL_USER_DISPATCH_CONFIG 0x4211

struct request {
    uint64_t padding;                  /* where the stub goes */
    uint64_t call_count, undo_count;
    uint64_t vacant_start, vacant_end; /* code that no thread may be in */
    uint64_t filled_call;              /* the one that gives a descriptor for `contents`, or NO_CALL */
    struct planned_call calls[MOST_CALLS]; /* what `code` does; those that undo come last */
    char code[STUB_BYTES - WAY_OUT_BYTES];
    char contents[];
};

/* What stub.S restores, in its order. */
struct saved {
    uint64_t signal_mask, rax, rbx, rcx, rdx, rdi, r8, r9, r10, r11, r12, r13, rsi, rip;
};
extern const char way_out[], way_out_saved[];

static struct request *request;
static size_t contents_bytes;

/* One that is in a system call is the best, as it is in no restartable sequence. A worker of the kernel's has no
 * address to return to. */
static struct thread *choose_thread(void)
{
    struct thread *chosen = NULL;
    for (struct thread *thread = threads; thread < threads + thread_count; thread++) {
        if (thread->phase != STOPPED || !thread->registers.rip)
            continue;
        if ((long)thread->registers.orig_rax >= 0)
            return thread;
        chosen = chosen ? chosen : thread;
    }
    if (!chosen)
        fail("waiting", EAGAIN);
    return chosen;
}

static void check_sandbox(pid_t tid)
{
    int mode = read_status(tid).seccomp_mode; /* it may have gained a filter on its way to the stop */
    for (size_t i = 0; i < request->call_count + request->undo_count; i++)
        require_allowed(tid, mode, &request->calls[i]);
    struct planned_call restoring_mask = {SYS_rt_sigprocmask, {SIG_SETMASK, ANY_VALUE, 0, 8, ANY_VALUE, ANY_VALUE}};
    require_allowed(tid, mode, &restoring_mask);
    uint64_t dispatch[4] = {0}; /* the mode comes first */
    if (ptrace(GET_SYSCALL_USER_DISPATCH_CONFIG, tid, sizeof dispatch, dispatch) == 0 && dispatch[0])
        fail("dispatch", EPERM);
}

/* The kernel aborts an interrupted restartable sequence on the way back to it. The stub would hide it. */
static void abort_rseq(struct thread *thread)
{
    struct {
        uint64_t area;
        uint32_t size, signature, flags, padding;
    } rseq = {0};
    struct {
        uint64_t version_and_flags, start, length, abort_to;
    } sequence;
    uint64_t current;
    const struct thread_facts *facts = facts_of(thread->tid);
    if (ptrace(GET_RSEQ_CONFIGURATION, thread->tid, sizeof rseq, &rseq) <= 0 && facts) /* before Linux 5.13 */
        rseq.area = facts->rseq_area;
    if (rseq.area && read_memory(rseq.area + RSEQ_CURRENT_SEQUENCE, &current, sizeof current) &&
        read_memory(current, &sequence, sizeof sequence) && thread->registers.rip - sequence.start < sequence.length)
        thread->registers.rip = sequence.abort_to;
}

/* The stub cannot leave the restart of the thread's own system call to the kernel, so this does as that would. */
static struct saved way_back(struct user_regs_struct r, uint64_t signal_mask)
{
    long result = r.rax;
    bool in_call = (long)r.orig_rax >= 0;
    bool resumed = result == -ERESTART_RESTARTBLOCK;
    if (in_call && (resumed || (result <= -ERESTARTSYS && result >= -ERESTARTNOHAND))) {
        r.rax = resumed ? SYS_restart_syscall : r.orig_rax;
        r.rip -= SYSCALL_INSTRUCTION_BYTES;
    }
    return (struct saved){signal_mask, r.rax, r.rbx, r.rcx, r.rdx, r.rdi, r.r8,
                          r.r9,        r.r10, r.r11, r.r12, r.r13, r.rsi, r.rip};
}

static void enter_stub(struct thread *thread, uint64_t signal_mask)
{
    uint64_t stub[STUB_BYTES / 8], all_signals = UINT64_MAX;
    struct saved saved = way_back(thread->registers, signal_mask);
    char *end = mempcpy(stub, request->code, sizeof request->code);
    end = mempcpy(end, way_out, way_out_saved - way_out);
    memcpy(end, &saved, sizeof saved);
    must(write_memory(thread->tid, request->padding, stub, STUB_BYTES / 8), "write");

    /* Signals are blocked only while the thread is in the stub, which would unblock them. */
    struct user_regs_struct entry = thread->registers;
    entry.rip = request->padding;
    entry.orig_rax = -1;
    thread->lent = true;
    must(ptrace(PTRACE_SETREGS, thread->tid, 0, &entry) == 0, "registers");
    must(ptrace(PTRACE_SETSIGMASK, thread->tid, sizeof all_signals, &all_signals) == 0, "mask");
}

static void leave_stub(struct thread *thread, uint64_t signal_mask)
{
    pid_t tid = thread->tid;
    /* Only from this kind of stop is the kernel sure to restart the thread's own system call. */
    must(ptrace(PTRACE_INTERRUPT, tid, 0, 0) == 0 && ptrace(PTRACE_CONT, tid, 0, 0) == 0, "resume");
    must(STOP_EVENT(next_stop(tid)) == PTRACE_EVENT_STOP, "resume");
    must(ptrace(PTRACE_SETSIGMASK, tid, sizeof signal_mask, &signal_mask) == 0, "mask");
    must(ptrace(PTRACE_SETREGS, tid, 0, &thread->registers) == 0, "registers");
    thread->lent = false;
}

static void run_to_system_call_stop(pid_t tid)
{
    for (int signal = 0;;) {
        must(ptrace(PTRACE_SYSCALL, tid, 0, signal) == 0, "resume");
        int status = next_stop(tid);
        if (status == SYSTEM_CALL_STOP)
            return;
        signal = STOP_EVENT(status) ? 0 : status; /* SIGSTOP cannot be blocked; it takes effect when we leave */
    }
}

static long make_next_call(pid_t tid)
{
    struct user_regs_struct registers;
    run_to_system_call_stop(tid); /* at the entry */
    run_to_system_call_stop(tid); /* at the exit */
    must(ptrace(PTRACE_GETREGS, tid, 0, &registers) == 0, "registers");
    return registers.rax;
}

/* Gives the open file, or minus an error. Its first word is the seal, which stays zero for as long as the stub
 * might undo the calls. */
static long fill(pid_t tid, long descriptor)
{
    char name[32];
    snprintf(name, sizeof name, "fd/%ld", descriptor);
    int file = open_thread_file(tid, name, O_WRONLY);
    if (file < 0)
        return -errno;
    errno = ENOSPC;
    ssize_t rest = contents_bytes - SEAL_BYTES;
    return pwrite(file, request->contents + SEAL_BYTES, rest, SEAL_BYTES) == rest ? file : -errno;
}

struct outcome {
    int error, failed_call; /* the first failure, if any */
    int filled_file;
};

static struct outcome make_calls(pid_t tid, FILE *output)
{
    struct outcome outcome = {.filled_file = -1};
    for (size_t i = 0; i < request->call_count + (outcome.error ? request->undo_count : 0); i++) {
        long result = make_next_call(tid);
        fprintf(output, "result %ld\n", result);
        if (i == request->filled_call && result >= 0)
            result = outcome.filled_file = fill(tid, result);
        if (result < 0 && !outcome.error) {
            outcome.failed_call = i;
            outcome.error = -result;
        }
    }
    return outcome;
}

/* It stops the target, makes sure that the calls can do no harm, and borrows one thread. That enters the stub, is
 * followed through the calls, and is put back as it was. Only then is the file sealed, and the padding restored. */
void inject_calls(int request_file, long patience, FILE *output)
{
    request = read_input(request_file, &contents_bytes);
    contents_bytes -= sizeof *request;
    if (target_is_frozen()) /* its thread would not run the stub until the thaw */
        fail("frozen", EAGAIN);
    stop_threads(patience);
    stop_at_least_one(patience);
    require_same_address_space();
    for (size_t i = 0; i < thread_count; i++)
        if (threads[i].registers.rip - request->padding < STUB_BYTES)
            fail("stub", EAGAIN); /* still on its way out of a dead helper's */
    if (!is_vacant(request->vacant_start, request->vacant_end))
        fail("occupied", EAGAIN);
    struct thread *thread = choose_thread();
    check_sandbox(thread->tid);
    abort_rseq(thread);

    uint64_t signal_mask, displaced[STUB_BYTES / 8];
    must(ptrace(PTRACE_GETSIGMASK, thread->tid, sizeof signal_mask, &signal_mask) == 0, "mask");
    must(read_memory(request->padding, displaced, sizeof displaced), "write");
    enter_stub(thread, signal_mask);
    struct outcome outcome = make_calls(thread->tid, output);
    leave_stub(thread, signal_mask);
    if (!outcome.error && outcome.filled_file >= 0)
        must(pwrite(outcome.filled_file, request->contents, SEAL_BYTES, 0) == SEAL_BYTES, "seal");
    write_memory(thread->tid, request->padding, displaced, STUB_BYTES / 8);
    if (outcome.error) {
        char what[32];
        snprintf(what, sizeof what, "call-%d", outcome.failed_call);
        fail(what, outcome.error);
    }
}
