// The daemon in the releases' recordings: one leak of each kind, a hoard, churn, and a loss from before the
// attach. With -DMENDED it no longer loses jobs.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noinline, noclone))

struct Job {
    virtual ~Job() { free(name); }
    void *name = calloc(1, 200);
};

struct Session {
    Session *next;
    char key[500];
};

Session *sessions;
void *volatile last;

OWN_FRAME void submit_job()
{
    Job *job = new Job;
    last = job;
#ifdef MENDED
    delete job;
#endif
}

OWN_FRAME void remember_session() { sessions = new Session{sessions, {}}; }
OWN_FRAME void reopen_log() { last = fdopen(STDERR_FILENO, "w"); }
OWN_FRAME void read_settings() { last = (void *)(long)open("/etc/passwd", O_RDONLY); }
OWN_FRAME void map_spool() { last = mmap(0, 65536, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
OWN_FRAME void known_leak() { last = calloc(1, 72); }
OWN_FRAME void start_up() { last = calloc(1, 3000); }

OWN_FRAME void answer_query()
{
    static void *recent;
    free(recent);
    last = recent = malloc(1000);
}

int main()
{
    for (int times = 0; times < 5; times++)
        start_up();
    puts("ready");
    fflush(stdout);
    for (int round = 0;; round++, usleep(50000)) {
        submit_job();
        remember_session();
        known_leak();
        answer_query();
        if (round % 4 == 0)
            reopen_log(), read_settings(), map_spool();
    }
}
