/* A master and its workers, all of one name. Each request is answered with a pid.
 *   worker        forks one that lasts
 *   brief         from now on, keeps a few short-lived ones running
 *   end PID       kills and reaps that worker
 *   reuse PID     the same, and then gives its pid to a stranger of 50 MB
 * On SIGUSR1 a worker loses 50 blocks of 100 bytes, and says `leaked`. On SIGUSR2 it takes 50 MB. */
#include <linux/sched.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define LARGE (50 << 20)

void *volatile block;
static sigset_t orders;

__attribute__((noipa)) static void leak_in_worker(void)
{
    block = memset(malloc(100), 1, 100);
    block = NULL;
}

static _Noreturn void work(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dprintf(STDOUT_FILENO, "%d\n", getpid());
    for (int order; sigwait(&orders, &order) == 0;) {
        if (order == SIGUSR2) {
            block = memset(malloc(LARGE), 1, LARGE);
            continue;
        }
        for (int i = 0; i < 50; i++)
            leak_in_worker();
        dprintf(STDOUT_FILENO, "leaked\n");
    }
    _exit(1);
}

static void *fork_brief_workers(void *unused)
{
    for (;;) {
        pid_t worker = fork();
        if (!worker)
            _exit(usleep(200000));
        waitpid(worker, NULL, 0);
    }
    return unused;
}

static void give_to_a_stranger(pid_t pid)
{
    struct clone_args same = {.exit_signal = SIGCHLD, .set_tid = (size_t)&pid, .set_tid_size = 1};
    usleep(20000); /* a process's start is known to the clock tick */
    if (syscall(SYS_clone3, &same, sizeof same) == 0) {
        prctl(PR_SET_NAME, "stranger");
        block = memset(malloc(LARGE), 1, LARGE);
        work();
    }
}

int main(void)
{
    sigaddset(&orders, SIGUSR1);
    sigaddset(&orders, SIGUSR2);
    sigprocmask(SIG_BLOCK, &orders, NULL);
    dprintf(STDOUT_FILENO, "ready\n");
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        pid_t pid = atoi(line + strcspn(line, " "));
        pthread_t thread;
        if (pid && kill(pid, SIGKILL) == 0)
            waitpid(pid, NULL, 0);
        if (!strncmp(line, "brief", 5))
            pthread_create(&thread, NULL, fork_brief_workers, NULL);
        if (!strncmp(line, "reuse", 5))
            give_to_a_stranger(pid);
        else if (strncmp(line, "worker", 6))
            dprintf(STDOUT_FILENO, "%d\n", getpid());
        else if (!fork())
            work();
    }
}
