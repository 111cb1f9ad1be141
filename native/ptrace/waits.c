#include "waits.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "memory.h"
#include "sandbox.h"
#include "tasks.h"

/* These return EINTR after any stop, though no handler ran and nothing was transferred. */
static bool is_never_restarted(long number)
{
    enum { SYS_IO_PGETEVENTS = 333, SYS_IO_URING_ENTER = 426, SYS_EPOLL_PWAIT2 = 441 };
    static const long calls[] = {
        SYS_epoll_wait, SYS_epoll_pwait, SYS_EPOLL_PWAIT2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop,
        SYS_io_getevents, SYS_IO_PGETEVENTS, SYS_IO_URING_ENTER, SYS_accept, SYS_accept4, SYS_connect,
        SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg,
        SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg,
        SYS_preadv2, SYS_pwritev2, SYS_sendfile, SYS_splice,
    };
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (calls[i] == number)
            return true;
    return false;
}

/* Has an interrupted system call made again, unless a signal handler runs first. */
void hide_interruption(pid_t tid, int seccomp_mode, struct user_regs_struct *registers)
{
    long number = registers->orig_rax, result = registers->rax;
    const uint64_t arguments[6] = {registers->rdi, registers->rsi, registers->rdx,
                                   registers->r10, registers->r8,  registers->r9};
    bool spurious = result == -EINTR && is_never_restarted(number);
    /* The kernel would resume it through restart_syscall, which a sandbox may punish. */
    bool fatal = number >= 0 && result == -ERESTART_RESTARTBLOCK &&
                 ask_sandbox(tid, seccomp_mode, SYS_restart_syscall, arguments) != ALLOWED;
    if (spurious || fatal) {
        registers->rax = -ERESTARTNOHAND;
        ptrace(PTRACE_SETREGS, tid, 0, registers);
    }
}

static size_t vector_bytes(uint64_t address, size_t count)
{
    struct iovec parts[IOV_MAX];
    ssize_t length = count <= IOV_MAX ? read_some_memory(address, parts, count * sizeof *parts) : 0;
    size_t bytes = 0;
    for (ssize_t i = 0; i < length / (ssize_t)sizeof *parts; i++)
        bytes += parts[i].iov_len;
    return bytes;
}

bool waits_in_long_write(pid_t tid)
{
    const char *text = read_thread_file(tid, "syscall");
    long number;
    uint64_t data, count;
    struct msghdr message;
    if (sscanf(text, "%ld %*x %lx %lx", &number, &data, &count) != 3)
        return false;
    switch (number) {
    case SYS_write:
    case SYS_sendto: return count > PIPE_BUF;
    case SYS_writev:
    case SYS_pwritev2: return vector_bytes(data, count) > PIPE_BUF;
    case SYS_sendmsg:
        return read_memory(data, &message, sizeof message) &&
               vector_bytes((uint64_t)message.msg_iov, message.msg_iovlen) > PIPE_BUF;
    default: return false;
    }
}
