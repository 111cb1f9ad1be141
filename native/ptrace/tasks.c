/* What /proc says of the target's threads. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "helper.h"

const char *read_thread_file(pid_t tid, const char *name)
{
    static char text[1 << 20]; /* the list of groups can be long */
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", tid, name);
    int file = open(path, O_RDONLY);
    ssize_t length = file < 0 ? -1 : read(file, text, sizeof text - 1);
    /* Whatever forbids this forbids ptrace too, and is reported there. */
    if (length < 0 && errno != ENOENT && errno != ESRCH && errno != EPERM)
        fail(name, errno);
    close(file);
    text[length < 0 ? 0 : length] = 0;
    return text;
}

char read_status(struct thread *thread)
{
    const char *status = read_thread_file(thread->tid, "status");
    const char *state = strstr(status, "\nState:\t"), *seccomp = strstr(status, "\nSeccomp:");
    thread->seccomp_mode = seccomp ? atoi(seccomp + strlen("\nSeccomp:")) : 0;
    /* A thread that is exiting no longer has an address space to report on. */
    return state && strstr(status, "\nVmSize:") ? state[strlen("\nState:\t")] : EXITED;
}

struct listing list_threads(pid_t pid)
{
    struct listing listing = {0};
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *tasks = opendir(path);
    if (!tasks)
        fail(errno == ENOENT ? "gone" : "threads", errno);
    for (struct dirent *entry; (entry = readdir(tasks));) {
        if (entry->d_name[0] == '.')
            continue;
        if (!(listing.tids = realloc(listing.tids, (listing.count + 1) * sizeof *listing.tids)))
            fail("memory", errno);
        listing.tids[listing.count++] = atoi(entry->d_name);
    }
    /* The kernel ends a listing early when it meets a thread that has just exited. */
    struct stat directory;
    listing.whole = fstat(dirfd(tasks), &directory) == 0 && directory.st_nlink == listing.count + 2;
    closedir(tasks);
    return listing;
}
