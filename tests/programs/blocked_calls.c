/* blocked_calls MILLISECONDS NAME...: makes each named blocking call in a thread of its own, the first in the main
 * thread. With no argument it lists the names.
 *
 * Each call ends after MILLISECONDS: by its timeout, or because a child process then does what it waits for. When
 * all have ended, it prints "NAME RESULT ERRNO MILLISECONDS" for each, and waits for the end of its input. */
#include <errno.h>
#include <linux/aio_abi.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <mqueue.h>
#include <netinet/in.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "slow_fuse.h"

#define LONG_BYTES (4 << 20) /* more than a pipe or a socket holds */
#define MOST_CALLS 80

static int milliseconds;
static struct timespec duration;
static struct timeval same_duration;
static char bytes[LONG_BYTES];
static pthread_barrier_t all_started;
/* The children wait for the first pipe to close, which it does MILLISECONDS after a byte is put into the second. */
static int alarm_pipe[2], start_pipe[2];

struct call {
    const char *name;
    long (*make)(struct call *);
    long result;
    int error;
    double began, took;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static struct timespec deadline(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    long nanoseconds = time.tv_nsec + duration.tv_nsec;
    return (struct timespec){time.tv_sec + duration.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

static long must(long result)
{
    if (result < 0) {
        dprintf(STDOUT_FILENO, "cannot prepare: %m\n");
        exit(1);
    }
    return result;
}

/* Makes the call once every thread is prepared. */
#define TIMED(expression) (begin(call), (expression))
static void begin(struct call *call)
{
    if (pthread_barrier_wait(&all_started) && write(start_pipe[1], "", 1))
        dprintf(STDOUT_FILENO, "ready\n");
    call->began = now();
}

static bool in_child(void)
{
    if (must(fork()))
        return false;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return true;
}

static void await_alarm(void) { (void)!read(alarm_pipe[0], bytes, 1); }

#define LATER(action) \
    if (in_child()) { \
        await_alarm(); \
        action; \
        pause(); \
    }

/* Like the other children this one stays, as its exit would send a signal. */
static void start_alarm_and_fuse(int fuse_device)
{
    must(pipe(alarm_pipe) | pipe(start_pipe));
    if (in_child()) {
        close(fuse_device);
        (void)!read(start_pipe[0], bytes, 1);
        nanosleep(&duration, NULL);
        close(alarm_pipe[1]);
        pause();
    }
    close(alarm_pipe[1]);
    if (in_child())
        serve_fuse(fuse_device, alarm_pipe[0]);
    close(fuse_device); /* or our exit would wait for ever for a dead server to flush our file */
}

/* ---- What the calls wait on ---- */

struct ends {
    int ours, theirs;
};

static struct ends pipe_ends(bool reading)
{
    int ends[2];
    must(pipe(ends));
    return (struct ends){ends[!reading], ends[reading]};
}

static struct ends socket_ends(int type)
{
    int ends[2];
    must(socketpair(AF_UNIX, type, 0, ends));
    return (struct ends){ends[0], ends[1]};
}

static int timing_out(int socket, int option)
{
    must(setsockopt(socket, SOL_SOCKET, option, &same_duration, sizeof same_duration));
    return socket;
}

static int listener(struct sockaddr_in *address)
{
    *address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listening = must(socket(AF_INET, SOCK_STREAM, 0));
    must(bind(listening, address, sizeof *address));
    must(listen(listening, 0) | getsockname(listening, address, &(socklen_t){sizeof *address}));
    return listening;
}

static void put(int descriptor, size_t count) { (void)!write(descriptor, bytes, count); }

static void drain(int descriptor)
{
    while (read(descriptor, bytes, sizeof bytes) > 0) {
    }
}

static int drained_later(struct ends ends)
{
    LATER(drain(ends.theirs));
    return ends.ours;
}

/* One byte is there already, and the second comes later. */
static int half_filled(struct ends ends)
{
    put(ends.theirs, 1);
    LATER(put(ends.theirs, 1));
    return ends.ours;
}

static int filled_later(struct ends ends)
{
    LATER(put(ends.theirs, 8));
    return ends.ours;
}

static struct ends terminal_ends(int least_bytes, int tenths)
{
    struct ends ends;
    struct termios modes;
    must(openpty(&ends.theirs, &ends.ours, NULL, NULL, NULL));
    tcgetattr(ends.ours, &modes);
    cfmakeraw(&modes);
    modes.c_cc[VMIN] = least_bytes, modes.c_cc[VTIME] = tenths;
    must(tcsetattr(ends.ours, TCSANOW, &modes));
    return ends;
}

static aio_context_t aio_context(void)
{
    aio_context_t context = 0;
    must(syscall(SYS_io_setup, 2, &context));
    return context;
}

/* Gives the ring, with a timeout queued. *completed tells whether that has come. */
static int ring_with_timeout(volatile unsigned **completed)
{
    struct io_uring_params about = {0};
    int ring = must(syscall(SYS_io_uring_setup, 1, &about)), access = PROT_READ | PROT_WRITE;
    char *queues = mmap(NULL, 4096, access, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *request = mmap(NULL, 4096, access, MAP_SHARED, ring, IORING_OFF_SQES);
    *request = (struct io_uring_sqe){.opcode = IORING_OP_TIMEOUT, .addr = (long)&duration, .len = 1};
    *(unsigned *)(queues + about.sq_off.tail) = 1;
    *completed = (unsigned *)(queues + about.cq_off.tail);
    return ring;
}

/* For this thread alone. */
static void forbid(int number)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}));
}

/* ---- The calls ---- */

static struct call known[MOST_CALLS];
static int known_count;
#define CALL(name) \
    static long make_##name(struct call *call); \
    __attribute__((constructor)) static void list_##name(void) { known[known_count++] = (struct call){#name, make_##name}; } \
    static long make_##name(struct call *call)
#define EVENT (&(struct epoll_event){0})
#define NO_SIGNALS (&(sigset_t){0})
#define ON(descriptor, expression) \
    { \
        int it = descriptor; \
        return TIMED(expression); \
    }

CALL(poll) { return TIMED(poll(NULL, 0, milliseconds)); }
CALL(ppoll) { return TIMED(ppoll(NULL, 0, &duration, NO_SIGNALS)); }
CALL(select) { return TIMED(select(0, NULL, NULL, NULL, &(struct timeval){duration.tv_sec, same_duration.tv_usec})); }
CALL(pselect) { return TIMED(pselect(0, NULL, NULL, NULL, &duration, NO_SIGNALS)); }
CALL(nanosleep) { return TIMED(syscall(SYS_nanosleep, &duration, NULL)); }
CALL(clock_nanosleep) { return TIMED(clock_nanosleep(CLOCK_MONOTONIC, 0, &duration, NULL)); }
CALL(futex) { return TIMED(syscall(SYS_futex, &(int){0}, FUTEX_WAIT, 0, &duration)); }
CALL(epoll_wait) ON(epoll_create1(0), epoll_wait(it, EVENT, 1, milliseconds))
CALL(epoll_pwait) ON(epoll_create1(0), epoll_pwait(it, EVENT, 1, milliseconds, NO_SIGNALS))
CALL(epoll_pwait2) ON(epoll_create1(0), syscall(441, it, EVENT, 1, &duration, NULL, 8))
CALL(sigtimedwait) { return TIMED(sigtimedwait(NO_SIGNALS, NULL, &duration)); }
CALL(semtimedop) ON(must(semget(IPC_PRIVATE, 1, 0600)), semtimedop(it, &(struct sembuf){0, -1}, 1, &duration))
CALL(sandboxed_poll) ON((forbid(SYS_restart_syscall), 0), poll(NULL, it, milliseconds))
CALL(sandboxed_sleep) ON((forbid(SYS_restart_syscall), 0), nanosleep(&duration, NULL) + it)
CALL(sandboxed_futex) ON((forbid(SYS_restart_syscall), 0), syscall(SYS_futex, &it, FUTEX_WAIT, 0, &duration))
CALL(read_pipe) ON(filled_later(pipe_ends(true)), read(it, bytes, 8))
CALL(read_terminal) ON(filled_later(terminal_ends(1, 0)), read(it, bytes, 1))
CALL(read_terminal_timed) ON(terminal_ends(0, milliseconds / 100).ours, read(it, bytes, 1))
CALL(read_terminal_two) ON(half_filled(terminal_ends(2, 0)), read(it, bytes, 2))
CALL(recv) ON(filled_later(socket_ends(SOCK_STREAM)), recv(it, bytes, 8, 0))
CALL(recv_timed) ON(timing_out(socket_ends(SOCK_STREAM).ours, SO_RCVTIMEO), recv(it, bytes, 1, 0))
CALL(read_socket_timed) ON(timing_out(socket_ends(SOCK_DGRAM).ours, SO_RCVTIMEO), read(it, bytes, 1))
CALL(recv_all) ON(half_filled(socket_ends(SOCK_STREAM)), recv(it, bytes, 2, MSG_WAITALL))
CALL(recvmmsg) ON(half_filled(socket_ends(SOCK_DGRAM)), recvmmsg(it, (struct mmsghdr[2]){0}, 2, 0, NULL))
CALL(accept_timed) ON(timing_out(listener(&(struct sockaddr_in){0}), SO_RCVTIMEO), accept(it, NULL, NULL))
CALL(write_pipe_long) ON(drained_later(pipe_ends(false)), write(it, bytes, LONG_BYTES))
CALL(write_terminal_long) ON(drained_later(terminal_ends(1, 0)), write(it, bytes, LONG_BYTES / 16))
CALL(send_long) ON(drained_later(socket_ends(SOCK_STREAM)), send(it, bytes, LONG_BYTES, 0))
CALL(writev_long) ON(drained_later(pipe_ends(false)), writev(it, (struct iovec[]){{bytes, 1}, {bytes, LONG_BYTES}}, 2))

CALL(clock_nanosleep_until)
{
    struct timespec end;
    return TIMED((end = deadline(CLOCK_MONOTONIC), clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL)));
}

CALL(condition)
{
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    struct timespec end;
    pthread_mutex_lock(&lock);
    return TIMED((end = deadline(CLOCK_REALTIME), pthread_cond_timedwait(&condition, &lock, &end)));
}

CALL(epoll_untimed)
{
    int epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, filled_later(pipe_ends(true)), &(struct epoll_event){EPOLLIN});
    return TIMED(epoll_wait(epoll, EVENT, 1, -1));
}

/* As Rust's and Go's own wrappers make it. Such code may count on its registers, so a change fails the call. */
CALL(epoll_inline)
{
    long result = SYS_epoll_wait, epoll = epoll_create1(0);
    struct epoll_event event;
    begin(call);
    register long timeout __asm__("r10") = milliseconds;
    __asm__ volatile("syscall" : "+a"(result), "+r"(timeout) : "D"(epoll), "S"(&event), "d"(1) : "rcx", "r11", "memory");
    return timeout == milliseconds ? result : -1000;
}

CALL(io_getevents)
{
    aio_context_t context = aio_context();
    return TIMED(syscall(SYS_io_getevents, context, 1, 1, &(struct io_event){0}, &duration));
}

CALL(io_pgetevents)
{
    aio_context_t context = aio_context();
    return TIMED(syscall(SYS_io_pgetevents, context, 1, 1, &(struct io_event){0}, &duration, NULL));
}

CALL(io_uring_submit_and_wait)
{
    volatile unsigned *completed;
    int ring = ring_with_timeout(&completed);
    long submitted = TIMED(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
    return submitted + 10 * *completed;
}

CALL(io_uring_wait)
{
    volatile unsigned *completed;
    int ring = ring_with_timeout(&completed);
    TIMED(syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0));
    long result = syscall(SYS_io_uring_enter, ring, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    return result + 10 * *completed;
}

CALL(semop)
{
    int set = must(semget(IPC_PRIVATE, 1, 0600));
    LATER(semop(set, &(struct sembuf){0, 1}, 1));
    return TIMED(syscall(SYS_semop, set, &(struct sembuf){0, -1}, 1));
}

CALL(msgrcv)
{
    int queue = must(msgget(IPC_PRIVATE, 0600));
    long message[] = {1, 0};
    LATER(msgsnd(queue, message, 8, 0));
    return TIMED(msgrcv(queue, message, 8, 0, 0));
}

CALL(mq_timedreceive)
{
    mqd_t queue = must(mq_open("/queue", O_RDWR | O_CREAT, 0600, &(struct mq_attr){.mq_maxmsg = 1, .mq_msgsize = 8}));
    struct timespec end;
    return TIMED((end = deadline(CLOCK_REALTIME), mq_timedreceive(queue, bytes, 8, NULL, &end)));
}

CALL(read_eventfd)
{
    int counter = eventfd(0, 0);
    LATER(eventfd_write(counter, 1));
    return TIMED(read(counter, bytes, 8));
}

CALL(write_pipe_full)
{
    struct ends ends = pipe_ends(false);
    put(ends.ours, fcntl(ends.ours, F_GETPIPE_SZ));
    int full = drained_later(ends);
    return TIMED(write(full, bytes, 100));
}

CALL(send_timed)
{
    int full = timing_out(socket_ends(SOCK_DGRAM).ours, SO_SNDTIMEO);
    while (send(full, bytes, 1000, MSG_DONTWAIT) > 0) {
    }
    return TIMED(send(full, bytes, 1000, 0));
}

CALL(sendfile)
{
    int file = memfd_create("file", 0), socket = drained_later(socket_ends(SOCK_STREAM));
    must(ftruncate(file, LONG_BYTES));
    return TIMED(sendfile(socket, file, NULL, LONG_BYTES));
}

CALL(accept)
{
    struct sockaddr_in address;
    int listening = listener(&address);
    LATER((void)!connect(socket(AF_INET, SOCK_STREAM, 0), &address, sizeof address));
    return TIMED(accept(listening, NULL, NULL)) > 0;
}

/* The first connection fills the listener's queue, so the second gets no answer. */
CALL(connect_timed)
{
    struct sockaddr_in address;
    int listening = listener(&address), second = timing_out(socket(AF_INET, SOCK_STREAM, 0), SO_SNDTIMEO);
    must(connect(socket(AF_INET, SOCK_STREAM, 0), &address, sizeof address));
    poll(&(struct pollfd){listening, POLLIN}, 1, -1);
    return TIMED(connect(second, &address, sizeof address));
}

CALL(flock)
{
    char path[32];
    int holder = memfd_create("file", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", holder);
    int ours = must(open(path, O_RDONLY));
    must(flock(holder, LOCK_EX));
    LATER(flock(holder, LOCK_UN));
    return TIMED(flock(ours, LOCK_EX));
}

CALL(open_fifo)
{
    must(mkfifo(OWN_DIRECTORY "/fifo", 0600));
    LATER(open(OWN_DIRECTORY "/fifo", O_WRONLY));
    return TIMED(open(OWN_DIRECTORY "/fifo", O_RDONLY)) > 0;
}

CALL(open_leased)
{
    int holder = must(open(OWN_DIRECTORY "/leased", O_RDONLY | O_CREAT, 0600));
    must(fcntl(holder, F_SETLEASE, F_RDLCK));
    must(fcntl(holder, F_SETOWN, 0)); /* so that nobody is signalled */
    LATER(fcntl(holder, F_SETLEASE, F_UNLCK));
    return TIMED(open(OWN_DIRECTORY "/leased", O_WRONLY)) > 0;
}

CALL(waitpid)
{
    pid_t child = must(syscall(SYS_clone, 0, NULL, NULL, NULL, 0)); /* its exit sends no signal */
    if (!child) {
        await_alarm();
        _exit(0);
    }
    return TIMED(waitpid(child, NULL, __WALL)) == child;
}

CALL(open_fuse) { return TIMED(open(FUSE_DIRECTORY "/file", O_RDONLY)) > 0; }

/* ---- Running them ---- */

static pthread_barrier_t all_ended;

static void make(struct call *call)
{
    call->result = call->make(call);
    call->error = call->result == -1 ? errno : 0;
    call->took = now() - call->began;
    pthread_barrier_wait(&all_ended);
}

/* It stays, for its children die with it. */
static _Noreturn void *make_and_stay(void *call)
{
    make(call);
    for (;;)
        pause();
}

int main(int argc, char **argv)
{
    for (int i = 0; argc == 1 && i < known_count; i++)
        puts(known[i].name);
    if (argc == 1)
        return 0;
    milliseconds = atoi(argv[1]);
    duration = (struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000};
    same_duration = (struct timeval){duration.tv_sec, duration.tv_nsec / 1000};
    struct call *calls[MOST_CALLS];
    int count = 0;
    for (int i = 2; i < argc; i++)
        for (struct call *call = known; call < known + known_count; call++)
            if (!strcmp(call->name, argv[i]))
                calls[count++] = call;

    /* Nothing that it creates outlives it. */
    int fuse_device = must(mount_fuse());
    must(unshare(CLONE_NEWIPC));
    start_alarm_and_fuse(fuse_device);
    pthread_barrier_init(&all_started, NULL, count);
    pthread_barrier_init(&all_ended, NULL, count);
    for (int i = 1; i < count; i++)
        pthread_create(&(pthread_t){0}, NULL, make_and_stay, calls[i]);
    make(calls[0]);
    for (int i = 0; i < count; i++)
        dprintf(STDOUT_FILENO, "%s %ld %d %.0f\n", calls[i]->name, calls[i]->result, calls[i]->error, calls[i]->took);
    drain(STDIN_FILENO);
}
