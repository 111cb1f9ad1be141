// Idles with a second thread, whose id it prints on request. With an argument, it forks a worker first.
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *answer(void *unused)
{
    char line[64];
    puts("ready");
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin))
        printf("%ld\n", syscall(SYS_gettid));
    return unused;
}

int main(int count, char **arguments)
{
    int lifeline[2];
    if (count > 1 && pipe(lifeline) == 0 && fork() == 0) {
        close(lifeline[1]);
        return read(lifeline[0], arguments[0], 1);
    }
    pthread_t thread;
    pthread_create(&thread, NULL, answer, NULL);
    return pthread_join(thread, NULL);
}
