/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reports what the kernel keeps of each thread of one process, without waking any of them.
 *
 * A thread that is not on a CPU has all its registers in the kernel's memory: the general ones at the top of
 * its kernel stack, the rest beside its task. This is an iterator: it runs in leaktop, once for each task of
 * the host, when leaktop reads from it. */
#include "core.h"
#include "thread_report.h"

char licence[] SECTION("license") = "Dual MIT/GPL";

struct upid { int nr; } RELOCATED;
struct pid { unsigned int level; struct upid numbers[1]; } RELOCATED;
struct thread_struct { unsigned long fsbase; } RELOCATED;
struct task_struct {
    void *stack, *mm, *files;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    int on_cpu;
    unsigned long nvcsw, nivcsw;
    struct thread_struct thread;
} RELOCATED;
struct task_struct___with_rseq_pointer { void *rseq; } RELOCATED;
struct files_struct { void *fdt; } RELOCATED;
struct fdtable { unsigned int max_fds; void *fd; } RELOCATED;
struct file { void *f_inode, *private_data; } RELOCATED;
struct inode { unsigned short i_mode; unsigned long i_ino; } RELOCATED;
struct socket { short type; void *sk; } RELOCATED;
struct sock { int sk_rcvlowat; long sk_rcvtimeo, sk_sndtimeo; } RELOCATED;

/* The vector registers moved behind a pointer in Linux 5.16, and out of the task in 6.16. */
union fpregs_state { u8 __padding[1]; } RELOCATED;
struct fpstate { union fpregs_state regs; } RELOCATED;
struct fpu { struct fpstate *fpstate; } RELOCATED;
struct fpu___with_state { union fpregs_state state; } RELOCATED;
struct thread_struct___with_fpu { struct fpu fpu; } RELOCATED;

/* x86-64's XSAVE area: how much of it is in use depends on the highest part that its header names. */
enum { XSAVE_HEADER = 512, UP_TO_HEADER = 576, UP_TO_AVX = 832 };
enum { AVX_PART = 1 << 2, AVX512_PARTS = 7 << 5 };
enum { KERNEL_STACK_BYTES = 16 << 10, FRED_PADDING = 16, USER_CODE_SEGMENT = 0x33, USER_STACK_SEGMENT = 0x2b };
enum { FILE_TYPE = 0170000, SOCKET = 0140000 };

/* The processes that leaktop is asking about, each at its pid modulo this. */
#define PLACES 64
struct wanted {
    u64 pids[PLACES];
};
MAP(wanted_pids, MAP_ARRAY, u32, struct wanted, 1, MAPPABLE);

static u64 (*const current_task)(void) = (void *)35;
static long (*const write_out)(void *file, const void *data, u32 size) = (void *)127;

/* The task's id in leaktop's own pid namespace. The iterator visits only tasks that have one. */
INLINE u64 id_of(u64 task)
{
    u64 level = FIELD(pid, FIELD(task_struct, current_task(), thread_pid), level);
    u64 ids = ADDRESS(pid, FIELD(task_struct, task, thread_pid), numbers);
    return FIELD(upid, ids + level * SIZE_OF(upid), nr);
}

INLINE u64 switches_of(u64 task) { return FIELD(task_struct, task, nvcsw) + FIELD(task_struct, task, nivcsw); }

/* Gives whether what lies below `top` are the registers of a 64-bit user thread. */
INLINE int read_registers(struct pt_regs *registers, u64 top)
{
    read_kernel(registers, sizeof *registers, top - sizeof *registers);
    return (u16)registers->cs == USER_CODE_SEGMENT && (u16)registers->ss == USER_STACK_SEGMENT;
}

INLINE u64 vector_area(u64 task)
{
    u64 fpu = HAS(thread_struct___with_fpu, fpu)
                  ? ADDRESS(thread_struct___with_fpu, ADDRESS(task_struct, task, thread), fpu)
                  : task + SIZE_OF(task_struct);
    return HAS(fpu, fpstate) ? ADDRESS(fpstate, FIELD(fpu, fpu, fpstate), regs) : ADDRESS(fpu___with_state, fpu, state);
}

#define PIECE_BYTES 64

/* Writes zeros for address 0. Non-zero if it cannot be read. It keeps its loop short for older JITs (kernel.h). */
static SEPARATE long write_piece(void *output, u64 address)
{
    u64 piece[PIECE_BYTES / 8] = {0};
    long error = address ? read_kernel(piece, sizeof piece, address) : 0;
    write_out(output, piece, sizeof piece);
    return error;
}

/* In pieces, as the stack is small and several readers may run at once. Gives whether all could be read. */
INLINE int write_vectors(void *output, u64 task)
{
    u64 area = vector_area(task), parts = kernel_number(area + XSAVE_HEADER, 8);
    u32 in_use = parts & AVX512_PARTS ? VECTOR_BYTES : parts & AVX_PART ? UP_TO_AVX : UP_TO_HEADER;
    long errors = 0;
    for (u32 at = 0; at < VECTOR_BYTES; at += PIECE_BYTES)
        errors |= write_piece(output, at < in_use ? area + at : 0);
    return !errors;
}

INLINE void read_socket(struct thread_summary *summary, u64 task, u32 descriptor)
{
    u64 table = FIELD(files_struct, FIELD(task_struct, task, files), fdt);
    if (descriptor >= FIELD(fdtable, table, max_fds))
        return;
    u64 file = kernel_number(FIELD(fdtable, table, fd) + 8 * (u64)descriptor, 8), inode = FIELD(file, file, f_inode);
    if ((FIELD(inode, inode, i_mode) & FILE_TYPE) != SOCKET)
        return;
    u64 socket = FIELD(file, file, private_data), sock = FIELD(socket, socket, sk);
    summary->socket_inode = FIELD(inode, inode, i_ino);
    summary->socket_type = FIELD(socket, socket, type);
    summary->receive_timeout = FIELD(sock, sock, sk_rcvtimeo);
    summary->send_timeout = FIELD(sock, sock, sk_sndtimeo);
    summary->low_water = FIELD(sock, sock, sk_rcvlowat);
}

struct visit {
    struct {
        void *output;
    } *iterator;
    u64 task;
};

SECTION("iter/task") int visit_task(struct visit *visit)
{
    u64 task = visit->task;
    struct wanted *wanted = element(&wanted_pids, 0);
    if (!task || !wanted)
        return 0;
    /* From here on it is a plain number, which the verifier lets us add to. */
    u64 typed = task;
    read_kernel(&task, sizeof task, (u64)&typed);
    u64 pid = id_of(FIELD(task_struct, task, group_leader));
    if (!pid || wanted->pids[pid & (PLACES - 1)] != pid || !FIELD(task_struct, task, mm))
        return 0;

    u64 switches = switches_of(task), was_running = FIELD(task_struct, task, on_cpu);
    int has_vectors = write_vectors(visit->iterator->output, task);
    struct thread_summary summary = {.pid = pid, .tid = id_of(task)};
    struct pt_regs *registers = (struct pt_regs *)summary.registers;
    u64 top = FIELD(task_struct, task, stack) + KERNEL_STACK_BYTES;
    int found = read_registers(registers, top) || read_registers(registers, top - FRED_PADDING);
    if (!found)
        registers->orig_ax = -1;
    summary.thread_pointer = FIELD(task_struct, task, thread.fsbase);
    if (HAS(task_struct___with_rseq_pointer, rseq))
        summary.rseq_area = FIELD(task_struct___with_rseq_pointer, task, rseq);
    read_socket(&summary, task, registers->di);
    int has_run = was_running || FIELD(task_struct, task, on_cpu) || switches_of(task) != switches;
    summary.resting = has_vectors && found && !has_run;
    write_out(visit->iterator->output, &summary, sizeof summary);
    return 0;
}
