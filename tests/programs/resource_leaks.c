/* Answers each line "VERB COUNT" with "done". Every function leak_NAME leaks in its own way, COUNT times;
 * with the verb `churn`, the same functions' results are all given back. */
#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define OWN static __attribute__((noinline, noipa))
#define PAGE 4096L
#define ANONYMOUS(address, size, flags) \
    mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (flags), -1, 0)

static int churning, listener, channel[2], kept[60000], kept_count, high = 3000;
static struct sockaddr_in address = {.sin_family = AF_INET};
static void *volatile sink;

static void need(long holds)
{
    if (!holds) {
        perror("resource_leaks");
        exit(1);
    }
}

OWN void keep(int descriptor)
{
    need(descriptor >= 0);
    if (churning)
        close(descriptor);
    else
        kept[kept_count++] = descriptor;
}

OWN void keep_mapped(void *start, size_t size)
{
    need(start != MAP_FAILED);
    if (churning)
        munmap(start, size);
}

#define LEAK(name, ...) \
    OWN void leak_##name(void) \
    { \
        __VA_ARGS__; \
        __asm__ volatile(""); /* no tail call */ \
    }
#define PAIR(call) \
    int ends[2]; \
    need(call == 0); \
    keep(ends[0]); \
    keep(ends[1])

OWN int connected(void)
{
    int client = socket(AF_INET, SOCK_STREAM, 0);
    need(connect(client, (struct sockaddr *)&address, sizeof address) == 0);
    return client;
}

/* Sends three descriptors to itself, behind another control message. */
OWN void pass_rights(int many)
{
    char byte = 0;
    union {
        struct cmsghdr head;
        char room[256];
    } control = {.head = {CMSG_LEN(3 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec data = {&byte, 1};
    struct mmsghdr message = {{.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control}};
    memcpy(CMSG_DATA(&control.head), (int[]){listener, listener, listener}, 3 * sizeof(int));
    message.msg_hdr.msg_controllen = CMSG_SPACE(3 * sizeof(int));
    need(sendmsg(channel[0], &message.msg_hdr, 0) == 1);
    message.msg_hdr.msg_controllen = sizeof control;
    need((many ? recvmmsg(channel[1], &message, 1, 0, NULL) : recvmsg(channel[1], &message.msg_hdr, 0)) == 1);
    int *rights = (int *)CMSG_DATA(CMSG_NXTHDR(&message.msg_hdr, &control.head));
    for (int i = 0; i < 3; i++)
        keep(rights[i]);
}

OWN void *nothing(void *argument) { return argument; }

OWN int cloned(void)
{
    int descriptor = -1;
    long child = syscall(SYS_clone, CLONE_PIDFD | SIGCHLD, 0, &descriptor, 0, 0);
    if (!child)
        _exit(0);
    waitpid(child, NULL, 0);
    return descriptor;
}

OWN int overwritten(void)
{
    int descriptor = open("/dev/null", O_RDONLY);
    need(descriptor >= 0);
    return descriptor;
}

OWN char *mapped_over(void)
{
    char *start = ANONYMOUS(NULL, 3 * PAGE, 0);
    need(start != MAP_FAILED);
    return start;
}

LEAK(open, keep(open("/dev/zero", O_RDONLY)))
LEAK(grow, keep(open("/dev/urandom", O_RDONLY)))
LEAK(openat, keep(openat(AT_FDCWD, "/", O_PATH)))
LEAK(socket, keep(socket(AF_INET, SOCK_DGRAM, 0)))
LEAK(socketpair, PAIR(socketpair(AF_UNIX, SOCK_STREAM, 0, ends)))
LEAK(pipe, PAIR(pipe(ends)))
LEAK(accept, int client = connected(); keep(accept(listener, NULL, NULL)); close(client))
LEAK(dup, keep(dup(listener)))
LEAK(dup2, keep(dup2(listener, overwritten())))
LEAK(dup3, keep(dup3(listener, churning ? 2999 : high++, 0)))
LEAK(fcntl, keep(fcntl(listener, F_DUPFD_CLOEXEC, 0)); fcntl(listener, F_GETFL))
LEAK(eventfd, keep(eventfd(0, 0)))
LEAK(epoll_create1, keep(epoll_create1(0)))
LEAK(timerfd_create, keep(timerfd_create(CLOCK_MONOTONIC, 0)))
LEAK(signalfd, sigset_t none = {0}; int made = signalfd(-1, &none, 0); signalfd(made, &none, 0); keep(made))
LEAK(inotify_init1, keep(inotify_init1(0)))
LEAK(memfd_create, keep(memfd_create("leaked", 0)))
LEAK(pidfd_open, keep(syscall(SYS_pidfd_open, getpid(), 0)))
LEAK(clone, keep(cloned()))
LEAK(recvmsg, pass_rights(0))
LEAK(recvmmsg, pass_rights(1))
LEAK(fopen, FILE *file = fopen("/dev/full", "r"); need(!!file); if (churning) fclose(file))
LEAK(fdopen, FILE *file = fdopen(open("/dev/full", O_RDONLY), "r"); need(!!file); if (churning) fclose(file))
LEAK(popen, FILE *file = popen(":", "r"); need(!!file); if (churning) pclose(file))
LEAK(tmpfile, FILE *file = tmpfile(); need(!!file); if (churning) fclose(file))
static DIR *(*volatile open_listing)(const char *) = opendir;
LEAK(opendir, DIR *listing = open_listing("/dev"); need(!!listing); if (churning) closedir(listing))
LEAK(fdopendir, DIR *listing = fdopendir(open("/dev", O_RDONLY)); need(!!listing); if (churning) closedir(listing))
/* Shaped like a DIR, but its descriptor is no directory's. */
LEAK(lookalike, long *pool = sink = malloc(32768 + 48); pool[0] = listener; pool[1] = 32768; if (churning) free(pool))
LEAK(mmap, keep_mapped(ANONYMOUS(NULL, 5 * PAGE - 1, 0), 5 * PAGE))
LEAK(mremap, keep_mapped(mremap(mapped_over(), 3 * PAGE, 9 * PAGE, MREMAP_MAYMOVE), 9 * PAGE))
LEAK(fixed, keep_mapped(ANONYMOUS(mapped_over(), 3 * PAGE, MAP_FIXED), 3 * PAGE))
LEAK(partly, char *start = ANONYMOUS(NULL, 10 * PAGE, 0); munmap(start, PAGE); munmap(start + 4 * PAGE, 2 * PAGE);
     munmap(start + 9 * PAGE, PAGE); keep_mapped(start + PAGE, 3 * PAGE); keep_mapped(start + 6 * PAGE, 3 * PAGE))
LEAK(thread, pthread_t thread; need(!pthread_create(&thread, NULL, nothing, NULL));
     if (churning) pthread_join(thread, NULL))
LEAK(malloc, sink = malloc(64 << 20); if (churning) free(sink))

static void (*const leaks[])(void) = {
    leak_open,    leak_openat,     leak_socket,  leak_socketpair,    leak_pipe,           leak_accept,
    leak_dup,     leak_dup2,       leak_dup3,    leak_fcntl,         leak_eventfd,        leak_epoll_create1,
    leak_signalfd, leak_pidfd_open, leak_clone,  leak_timerfd_create, leak_inotify_init1, leak_memfd_create,
    leak_recvmsg, leak_recvmmsg,   leak_fopen,   leak_fdopen,        leak_mmap,           leak_mremap,
    leak_fixed,   leak_partly,     leak_thread,  leak_malloc,        leak_popen,          leak_tmpfile,
    leak_opendir, leak_fdopendir, leak_lookalike,
};

OWN void closed_by_range(void)
{
    int ends[2];
    need(pipe(ends) == 0 && dup2(ends[0], 2990) > 0 && dup2(ends[0], 2995) > 0);
    close(ends[0]);
    close(ends[1]);
    need(syscall(SYS_close_range, 2990, 2995, 0) == 0);
}

OWN void busy(int rounds)
{
    while (rounds--) {
        close(overwritten());
        if (rounds % 8 == 0)
            munmap(mapped_over(), 3 * PAGE);
    }
}

OWN void *rival(void *argument)
{
    for (int i = 0; i < 500; i++) {
        busy(40);
        need(open("/dev/zero", O_RDONLY) >= 0 && ANONYMOUS(NULL, 3 * PAGE, 0) != MAP_FAILED);
    }
    return argument;
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void obey(const char *verb, int count)
{
    static void *region;
    churning = !strcmp(verb, "churn");
    for (int i = 0; i < count; i++) {
        if (churning || !strcmp(verb, "all")) {
            for (size_t kind = 0; kind < sizeof leaks / sizeof *leaks; kind++)
                leaks[kind]();
            closed_by_range();
        } else if (!strcmp(verb, "grow")) {
            leak_grow();
        } else if (!strcmp(verb, "close")) {
            close(kept[--kept_count]);
        } else if (!strcmp(verb, "swap")) { /* the same number, on another file */
            need(dup2(listener, kept[kept_count - 1 - i]) >= 0);
        } else if (!strcmp(verb, "map")) {
            need((region = ANONYMOUS(NULL, 100 * PAGE, 0)) != MAP_FAILED);
        } else if (!strcmp(verb, "trim")) {
            munmap((char *)region + (2 * i + 1) * PAGE, PAGE);
        } else if (!strcmp(verb, "heavy")) { /* a second of churn, with a hundred leaks in it */
            for (double began = seconds(), leaked = 0; leaked < 100; busy(16))
                for (; leaked < 100 && leaked < 100 * (seconds() - began); leaked++)
                    leak_open();
        } else if (!strcmp(verb, "race")) {
            pthread_t threads[4];
            for (int each = 0; each < 4; each++)
                need(!pthread_create(&threads[each], NULL, rival, NULL));
            for (int each = 0; each < 4; each++)
                pthread_join(threads[each], NULL);
        }
    }
}

int main(int argc, char **argv)
{
    socklen_t size = sizeof address;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max < 60000 ? limit.rlim_max : 60000;
    setrlimit(RLIMIT_NOFILE, &limit);
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    listener = socket(AF_INET, SOCK_STREAM, 0);
    need(!bind(listener, (struct sockaddr *)&address, size) && !listen(listener, 16));
    need(!getsockname(listener, (struct sockaddr *)&address, &size) && !socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
    need(!setsockopt(channel[1], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)));
    if (argc == 3) {
        obey(argv[1], atoi(argv[2]));
        return 0;
    }
    char line[64], verb[16];
    int count;
    setlinebuf(stdout);
    puts("ready");
    while (fgets(line, sizeof line, stdin) && sscanf(line, "%15s %d", verb, &count) == 2) {
        obey(verb, count);
        puts("done");
    }
}
