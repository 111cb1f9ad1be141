/* Lives close to its limits, and does what each line tells it. It answers "ok", or the error. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

enum { BLOCKS = 20000, PAGE = 4096, NOBODY = 65534 };
void *volatile blocks[BLOCKS], *volatile block, *volatile ballast;

__attribute__((noipa)) void site_leak(void)
{
    block = malloc(100);
    block = NULL;
}

/* Replaces every block, at many depths of the stack, so that much of the gate's tables is written to. */
__attribute__((noipa)) static void churn(int first, int depth)
{
    for (int i = first; i < BLOCKS; i += 1000) {
        free(blocks[i]);
        blocks[i] = memset(malloc(200), 1, 200);
    }
    if (depth)
        churn(first + 1, depth - 1);
    block = NULL;
}

static char *map(long bytes, int protection) { return mmap(0, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

/* Pages of alternating protection cannot be merged into one mapping. */
static int add_mappings(long count)
{
    char *pages = map(count * PAGE, PROT_NONE);
    for (long i = 1; i < count; i += 2)
        if (mprotect(pages + i * PAGE, PAGE, PROT_READ))
            return -1;
    return 0;
}

static int lock_as_a_user(long limit, int flags)
{
    return setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}) || setuid(NOBODY) || (flags && mlockall(flags));
}

static int sleep_for_good(void *unused)
{
    while (pause())
        continue;
    return 0;
}

/* The child leaks a block at each SIGUSR1, and says so. */
static int fork_child(void)
{
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    pid_t child = fork();
    for (int signal; !child; puts("leaked")) {
        sigwait(&wanted, &signal);
        churn(0, 10);
        site_leak();
    }
    return child;
}

static long gate_page;
static volatile sig_atomic_t was_caught;

static void wait_if_in_gate(int signal, siginfo_t *info, void *context)
{
    char line;
    if (was_caught || ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] / PAGE != gate_page)
        return;
    was_caught = write(STDOUT_FILENO, "caught\n", 7) == 7 && read(STDIN_FILENO, &line, 1) == 1;
}

/* Allocates until a timer's signal finds it in the gate. The handler then waits for an empty line. */
static int get_caught(long gate)
{
    gate_page = gate / PAGE;
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = wait_if_in_gate, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    while (!was_caught)
        free(block = malloc(10));
    return setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static int obey(const char *verb, long number)
{
    static char stack[1 << 16];
    char *area;
    if (!strcmp(verb, "churn"))
        churn(0, 999);
    else if (!strcmp(verb, "leak"))
        site_leak();
    else if (!strcmp(verb, "fill"))
        ballast = memset(malloc(number), 1, number);
    else if (!strcmp(verb, "reserve"))
        return map(number, PROT_NONE) == MAP_FAILED ? -1 : 0;
    else if (!strcmp(verb, "borrow"))
        return (area = map(number, PROT_READ | PROT_WRITE)) == MAP_FAILED ? -1 : munmap(area, number);
    else if (!strcmp(verb, "mappings"))
        return add_mappings(number);
    else if (!strcmp(verb, "lock-future"))
        return -lock_as_a_user(number, MCL_FUTURE);
    else if (!strcmp(verb, "lock-limit"))
        return -lock_as_a_user(number, 0);
    else if (!strcmp(verb, "lock-all"))
        return mlockall(MCL_CURRENT);
    else if (!strcmp(verb, "get-caught"))
        return get_caught(number);
    else if (!strcmp(verb, "fork"))
        return fork_child();
    else if (!strcmp(verb, "share"))
        return clone(sleep_for_good, stack + sizeof stack, CLONE_VM | SIGCHLD, NULL);
    else
        abort();
    return 0;
}

int main(void)
{
    setbuf(stdout, NULL);
    puts("ready");
    for (char line[64], verb[32]; fgets(line, sizeof line, stdin);) {
        long number = 0;
        sscanf(line, "%31s %ld", verb, &number);
        int result = obey(verb, number);
        if (result > 0)
            printf("%d\n", result);
        else
            puts(result ? strerror(errno) : "ok");
    }
}
