// Takes memory in the way that each line asks for: a word, and a number of kilobytes or of things.
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { BLOCK = 1000, THREAD_STACK = 1 << 20 };
static void **blocks;
static char *segment;
static size_t segment_used;
static volatile char sink;
static sem_t filled;

static char *map(size_t bytes, int flags, int descriptor)
{
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, descriptor, 0);
    if (memory == MAP_FAILED)
        exit(1);
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    return memory;
}

static void read_pages(const char *memory, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += 4096)
        sink = memory[at];
}

__attribute__((noinline)) void take_blocks(long count)
{
    while (count--) {
        void **block = memset(malloc(BLOCK), 1, BLOCK);
        *block = blocks;
        blocks = block;
    }
}

// The newest stays, so malloc cannot give the heap's end back.
static void free_older_blocks(void)
{
    for (void **block = *blocks, **next; block; block = next) {
        next = *block;
        free(block);
    }
    *blocks = NULL;
}

static int idle(void *unused)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (;;)
        pause();
    return 0;
}

static void *fill_stack(void *unused)
{
    volatile char frame[THREAD_STACK];
    for (int at = 0; at < THREAD_STACK; at += 4096)
        frame[at] = 1;
    sink = frame[0];
    sem_post(&filled);
    idle(NULL);
    return unused;
}

static long obey(const char *word, long number, const char *path)
{
    size_t bytes = number * 1024;
    pthread_t thread;
    if (!strcmp(word, "blocks"))
        take_blocks(number);
    else if (!strcmp(word, "free"))
        free_older_blocks();
    else if (!strcmp(word, "private"))
        memset(map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1), 1, bytes);
    else if (!strcmp(word, "shared"))
        memset(map(bytes, MAP_SHARED | MAP_ANONYMOUS, -1), 1, bytes);
    else if (!strcmp(word, "reserve"))
        segment = map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    else if (!strcmp(word, "zeros"))
        read_pages(map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1), bytes);
    else if (!strcmp(word, "file"))
        read_pages(map(bytes, MAP_PRIVATE, open(path, O_RDONLY)), bytes);
    else if (!strcmp(word, "segment"))
        segment = map(bytes, MAP_SHARED, open(path, O_RDWR));
    else if (!strcmp(word, "touch"))
        memset(segment + segment_used, 1, bytes), segment_used += bytes;
    else if (!strcmp(word, "threads"))
        while (number--) {
            pthread_create(&thread, NULL, fill_stack, NULL);
            sem_wait(&filled);
        }
    else if (!strcmp(word, "fork"))
        return fork() ?: idle(NULL);
    else if (!strcmp(word, "clone"))
        return clone(idle, map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1) + bytes, CLONE_VM | SIGCHLD, NULL);
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

int main(void)
{
    char line[4200], word[16], path[4096];
    long number;
    sem_init(&filled, 0, 0);
    setlinebuf(stdout);
    puts("ready");
    while (fgets(line, sizeof line, stdin) && sscanf(line, "%15s %ld %4095s", word, &number, path) > 0)
        printf("%ld\n", obey(word, number, path));
}
