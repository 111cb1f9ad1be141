#include "tasks.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "failure.h"

/* PF_IO_WORKER. Before Linux 5.12 the bit meant something else, so the thread's name must agree. */
#define IO_WORKER_FLAG 0x10
#define SPARE_DESCRIPTORS 16 /* more than the helper has open at once for all else */

static int process;

void use_process(int directory) { process = directory; }

int open_thread_file(pid_t tid, const char *name, int flags)
{
    char path[64];
    snprintf(path, sizeof path, "task/%d/%s", tid, name);
    return openat(process, path, flags);
}

bool belongs_to_target(pid_t tid)
{
    char path[32];
    snprintf(path, sizeof path, "task/%d", tid);
    return faccessat(process, path, F_OK, 0) == 0;
}

int keep_thread_file(pid_t tid, const char *name)
{
    static struct rlimit limit;
    if (!limit.rlim_cur && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    int file = open_thread_file(tid, name, O_RDONLY);
    if (file + SPARE_DESCRIPTORS < (long)limit.rlim_cur)
        return file;
    close(file);
    return -1;
}

const char *read_thread_file(pid_t tid, const char *name)
{
    static char text[1 << 20]; /* the list of groups can be long */
    int file = open_thread_file(tid, name, O_RDONLY);
    ssize_t length = file < 0 ? -1 : read(file, text, sizeof text - 1);
    /* Whatever forbids this forbids ptrace too, and is reported there. */
    if (length < 0 && errno != ENOENT && errno != ESRCH && errno != EPERM && errno != EACCES)
        fail(name, errno);
    close(file);
    text[length < 0 ? 0 : length] = 0;
    return text;
}

bool stat_thread_file(pid_t tid, const char *name, struct statx *about)
{
    int file = open_thread_file(tid, name, O_PATH);
    bool found = file >= 0 && statx(file, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, about) == 0;
    close(file);
    return found;
}

const char *text_after(const char *text, const char *label)
{
    const char *found = strstr(text, label);
    return found ? found + strlen(label) : "";
}

/* A field of a stat file, by its number in proc(5). `name_end` is the end of the second, which can hold anything. */
static const char *stat_field(const char *name_end, int number)
{
    for (int field = 2; field < number; field++)
        name_end = text_after(name_end, " ");
    return name_end;
}

struct task read_task(pid_t tid)
{
    enum { STATE = 3, FLAGS = 9, ADDRESS_SPACE = 23, CPU = 39, POLICY = 41 };
    const char *text = read_thread_file(tid, "stat"), *name_end = strrchr(text, ')');
    if (!name_end || !atol(stat_field(name_end, ADDRESS_SPACE))) /* an exiting thread has let go of that */
        return (struct task){.state = EXITED};
    int policy = atoi(stat_field(name_end, POLICY));
    return (struct task){
        .state = *stat_field(name_end, STATE),
        .cpu = atoi(stat_field(name_end, CPU)),
        .is_real_time = policy != SCHED_OTHER && policy != SCHED_BATCH && policy != SCHED_IDLE,
        .is_io_worker = atol(stat_field(name_end, FLAGS)) & IO_WORKER_FLAG && strstr(text, " (iou-"),
    };
}

struct status read_status(pid_t tid)
{
    const char *text = read_thread_file(tid, "status");
    return (struct status){
        .seccomp_mode = atoi(text_after(text, "\nSeccomp:")),
        .switches = atol(text_after(text, "\nvoluntary_ctxt_switches:")),
    };
}

struct listing list_threads(void)
{
    struct listing listing = {0};
    int directory = openat(process, "task", O_RDONLY | O_DIRECTORY);
    DIR *tasks = directory < 0 ? NULL : fdopendir(directory);
    if (!tasks)
        fail(errno == ENOENT || errno == ESRCH ? "gone" : "threads", errno);
    for (struct dirent *entry; (entry = readdir(tasks));) {
        if (entry->d_name[0] == '.')
            continue;
        must((listing.tids = realloc(listing.tids, (listing.count + 1) * sizeof *listing.tids)), "memory");
        listing.tids[listing.count++] = atoi(entry->d_name);
    }
    /* The kernel ends a listing early when it meets a thread that has just exited. The directory has a link
     * for each thread, and two of its own. */
    struct stat about;
    listing.whole = fstat(directory, &about) == 0 && about.st_nlink == listing.count + 2;
    closedir(tasks);
    return listing;
}
