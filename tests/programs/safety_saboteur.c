/* saboteur kill|fail|stall|wait N MARK COMMAND...
 * Runs leaktop's ptrace helper, and strikes as it is about to make its Nth step; then creates the file MARK.
 * `wait` goes on when MARK is removed. It does not strike if MARK exists.
 * Every system call can fail; only some can change what a kill does. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_step(const struct user_regs_struct *call, bool failing)
{
    static bool past_start_up;
    static int words; /* a long run of peeks and pokes is struck only in its first few */
    long number = call->orig_rax;
    past_start_up |= number == SYS_timer_create;
    bool word = number == SYS_ptrace && (call->rdi == PTRACE_PEEKDATA || call->rdi == PTRACE_POKEDATA);
    words = word ? words + 1 : 0;
    bool acts = number == SYS_ptrace || number == SYS_pwrite64 || number == SYS_write;
    return past_start_up && words < 8 && number != SYS_exit_group && (failing || acts);
}

int main(int argc, char **argv)
{
    if (access(argv[3], F_OK) == 0)
        execv(argv[4], argv + 4);
    pid_t helper = fork();
    if (!helper) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execv(argv[4], argv + 4);
    }
    int status, steps_left = atoi(argv[2]);
    bool failing = !strcmp(argv[1], "fail");
    waitpid(helper, &status, 0);
    ptrace(PTRACE_SETOPTIONS, helper, 0, PTRACE_O_TRACESYSGOOD);
    struct user_regs_struct call;
    for (int signal = 0; steps_left;) {
        ptrace(PTRACE_SYSCALL, helper, 0, signal);
        if (waitpid(helper, &status, 0) < 0 || !WIFSTOPPED(status))
            return 0;
        signal = WSTOPSIG(status) & 0x80 ? 0 : WSTOPSIG(status);
        ptrace(PTRACE_GETREGS, helper, 0, &call);
        steps_left -= !signal && (long)call.rax == -ENOSYS && is_step(&call, failing);
    }
    close(creat(argv[3], 0600));
    if (failing) {
        call.orig_rax = -1;
        call.rax = -EIO;
        ptrace(PTRACE_SETREGS, helper, 0, &call);
        ptrace(PTRACE_DETACH, helper, 0, 0);
    } else if (!strcmp(argv[1], "wait")) {
        while (access(argv[3], F_OK) == 0)
            usleep(1000);
        ptrace(PTRACE_DETACH, helper, 0, 0);
    } else if (!strcmp(argv[1], "kill")) {
        kill(helper, SIGKILL);
    }
    return waitpid(helper, &status, 0) < 0;
}
