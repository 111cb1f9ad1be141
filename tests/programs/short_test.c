/* A test that ends at once. The first argument says what it does, and with none it never calls malloc.
 * Nothing wipes the stack: a check must cope with the stale pointers that a real test leaves. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#define MODE(name) if (!strcmp(mode, name))
#define VISIBLE __attribute__((noipa))

extern char **environ;
void *volatile block, *volatile kept;
static int ready[2];

VISIBLE void lose(size_t size) { block = malloc(size), block = NULL; }

VISIBLE void handle(int is_bad)
{
    block = malloc(64);
    if (!is_bad)
        free(block);
    block = NULL;
}

VISIBLE void lose_a_local(void)
{
    void *volatile locals[12];
    locals[0] = malloc(300);
    for (int i = 1; i < 12; i++) /* wherever the frames of exit() have a gap, it holds this pointer */
        locals[i] = locals[0];
}

VISIBLE void lose_a_list(void)
{
    void **head = calloc(1, 40);
    block = head;
    *(void *volatile *)head = calloc(1, 50);
    block = NULL;
}

VISIBLE void hold_and_exit(void)
{
    void *volatile local = malloc(77);
    exit(!local);
}

static void *hold_and_wait(void *unused)
{
    void *volatile local = malloc(88);
    if (write(ready[1], "", 1) == 1)
        pause();
    return local ? unused : NULL;
}

static void *lose_and_return(void *unused)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (int i = 1; i <= 300000; i++)
        handle(i == 299000);
    return unused;
}

static void *churn(void *unused)
{
    void *volatile blocks[64] = {0};
    for (unsigned random = 0;; random = random * 1103515245 + 12345) {
        void *old = blocks[random >> 16 & 63];
        blocks[random >> 16 & 63] = malloc(16 + (random >> 8) % 5000);
        free(old);
    }
    return unused;
}

static void *exec_again(void *arguments)
{
    execv(*(char **)arguments, arguments);
    return NULL;
}

/* Nobody may see a stop, or be woken by a signal that they ignore. */
static int notices_nothing(void)
{
    int status, waiting = epoll_create(1);
    struct epoll_event event = {.events = EPOLLIN};
    if (pipe(ready) || epoll_ctl(waiting, EPOLL_CTL_ADD, ready[0], &event))
        return 0;
    pid_t parent = getpid(), child = fork();
    if (!child) {
        for (int i = 0; i < 20; i++)
            usleep(1000), kill(parent, SIGWINCH);
        _exit(write(ready[1], "", 1) != 1 || !dlopen("libm.so.6", RTLD_NOW));
    }
    return epoll_wait(waiting, &event, 1, -1) == 1 && waitpid(child, &status, WUNTRACED | WCONTINUED) == child && !status;
}

/* Job control works as ever. */
static int stops_and_goes_on(void)
{
    int status;
    pid_t child = fork();
    if (!child)
        _exit(raise(SIGSTOP));
    return waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status) && !kill(child, SIGCONT) &&
           waitpid(child, &status, 0) == child && !status;
}

int main(int count, char **arguments)
{
    const char *mode = count > 1 ? arguments[1] : "";
    char *leaking[] = {arguments[0], "leak", NULL}, byte;
    pthread_t thread;
    pid_t child;
    MODE("skip") return 77;
    MODE("unnoticed") return !notices_nothing() || !stops_and_goes_on();
    MODE("freed") handle(0);
    MODE("held") kept = malloc(10);
    MODE("held_by_a_frame") hold_and_exit();
    MODE("held_by_a_thread")
        return pipe(ready) || pthread_create(&thread, NULL, hold_and_wait, NULL) || read(ready[0], &byte, 1) != 1;
    MODE("busy_at_exit") for (int i = 0; i < 3; i++) pthread_create(&thread, NULL, churn, NULL), usleep(3000);
    MODE("once") lose(50000000);
    MODE("local") lose_a_local();
    MODE("list") lose_a_list();
    MODE("leak") for (int i = 0; i < 100; i++) lose(1000);
    MODE("rare") for (int i = 1; i <= 100000; i++) handle(i % 10000 == 5000);
    MODE("thread") pthread_create(&thread, NULL, lose_and_return, NULL), pthread_join(thread, NULL);
    MODE("realloc") kept = malloc(10), kept = realloc(kept, (size_t)count << 60);
    MODE("fork") if (!fork()) lose(1000);
    MODE("inherit") lose(1000), (void)(fork() && fork() && fork());
    MODE("child_drops") kept = malloc(123), (void)(fork() || (kept = NULL));
    MODE("spawn") posix_spawn(&child, arguments[0], NULL, NULL, leaking, environ);
    MODE("thread_execs") pthread_create(&thread, NULL, exec_again, leaking), pause();
    MODE("killed") if (!fork()) lose(1000), handle(0), raise(SIGKILL);
    MODE("daemon") if (!daemon(1, 1)) usleep(200000), lose(1000);
    MODE("plugin") ((void (*)(void))dlsym(dlopen(arguments[2], RTLD_LAZY), "work"))();
    MODE("unloaded") dlclose(dlopen(arguments[2], RTLD_NOW));
    while (wait(NULL) > 0) {}
    return 0;
}
