/* A process that is never traced. `call COUNT` makes so many of the cheapest system calls, and `sleep COUNT` sets off
 * so many timers. It answers with the nanoseconds of CPU time that each took. */
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static double cpu_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(void)
{
    char kind[16];
    long count;
    setlinebuf(stdout);
    puts("ready");
    while (scanf("%15s %ld", kind, &count) == 2) {
        double began = cpu_nanoseconds();
        for (long i = 0; i < count; i++) {
            if (kind[0] == 's') /* the shortest sleep that still sets a timer */
                nanosleep(&(struct timespec){.tv_nsec = 1}, NULL);
            else
                syscall(SYS_getppid);
        }
        printf("%.1f\n", (cpu_nanoseconds() - began) / count);
    }
}
