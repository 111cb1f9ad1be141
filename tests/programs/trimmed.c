/* trimmed KIND: has freed 64 MB below a block that it keeps, so malloc cannot give that back by itself.
 *   idle      allocates only when it is asked to
 *   ticking   allocates every millisecond
 *   churning  has four threads that fill and empty their heaps, and check their blocks and errno; one also forks
 *   sandboxed ticks, in a thread whose own seccomp filter kills on madvise
 * It answers each line with "ok" once every thread has done another round, and exits if a check fails. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FREED_BLOCKS = 64000, FREED_BYTES = 1000, KEPT_BLOCKS = 64, MOST_THREADS = 4 };

static atomic_ulong rounds[MOST_THREADS];
static bool churning;
void *volatile block, *volatile last;

static void require(bool holds, const char *what)
{
    if (!holds) {
        dprintf(STDOUT_FILENO, "broken: %s\n", what);
        _exit(1);
    }
}

static void leave_free_memory(void)
{
    static void *blocks[FREED_BLOCKS];
    for (int i = 0; i < FREED_BLOCKS; i++)
        blocks[i] = memset(block = malloc(FREED_BYTES), 1, FREED_BYTES);
    last = malloc(FREED_BYTES);
    for (int i = 0; i < FREED_BLOCKS; i++)
        free(blocks[i]);
}

static void *work(void *index)
{
    struct {
        unsigned char *bytes;
        size_t size;
    } kept[KEPT_BLOCKS] = {0};
    for (unsigned seed = (long)index;; usleep(1000)) {
        rounds[(long)index]++;
        for (int turn = 0; turn < (churning ? 8 : 1); turn++) {
            int at = rand_r(&seed) % KEPT_BLOCKS;
            for (size_t i = 0; i < kept[at].size; i += 61)
                require(kept[at].bytes[i] == at + 1, "a block's contents");
            free(kept[at].bytes);
            size_t size = kept[at].size = 1 + rand_r(&seed) % (churning ? 40000 : 100);
            *(volatile int *)&errno = EDOM;
            kept[at].bytes = turn % 3 == 0 ? malloc(size) : turn % 3 == 1 ? calloc(1, size) : aligned_alloc(64, size);
            require(kept[at].bytes && *(volatile int *)&errno == EDOM, "an allocation's result or errno");
            memset(kept[at].bytes, at + 1, size);
        }
        if (churning && !index && rounds[0] % 20 == 0) {
            int status;
            pid_t child = fork();
            if (!child)
                _exit((block = malloc(100000)) ? 7 : 0);
            require(waitpid(child, &status, 0) == child && status == 7 << 8, "a child's status");
        }
    }
    return NULL;
}

static void forbid_madvise(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    require(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}), "seccomp");
}

static void *work_in_sandbox(void *index)
{
    forbid_madvise();
    return work(index);
}

int main(int argc, char **argv)
{
    churning = !strcmp(argv[1], "churning");
    long threads = churning ? MOST_THREADS : strcmp(argv[1], "idle") != 0;
    leave_free_memory();
    for (long i = 0; i < threads; i++)
        pthread_create(&(pthread_t){0}, NULL, strcmp(argv[1], "sandboxed") ? work : work_in_sandbox, (void *)i);
    dprintf(STDOUT_FILENO, "ready\n");
    for (char letter; read(STDIN_FILENO, &letter, 1) == 1;) {
        if (letter != '\n')
            continue;
        free(block = malloc(100));
        for (int i = 0; i < threads; i++)
            for (unsigned long before = rounds[i]; rounds[i] == before;)
                usleep(500);
        dprintf(STDOUT_FILENO, "ok\n");
    }
}
