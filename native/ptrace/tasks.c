#include "tasks.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "failure.h"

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
    int directory = open_thread_file(tid, ".", O_PATH);
    close(directory);
    return directory >= 0;
}

const char *read_thread_file(pid_t tid, const char *name)
{
    static char text[1 << 20]; /* the list of groups can be long */
    int file = open_thread_file(tid, name, O_RDONLY);
    ssize_t length = file < 0 ? -1 : read(file, text, sizeof text - 1);
    /* Whatever forbids this forbids ptrace too, and is reported there. */
    if (length < 0 && errno != ENOENT && errno != ESRCH && errno != EPERM)
        fail(name, errno);
    close(file);
    text[length < 0 ? 0 : length] = 0;
    return text;
}

/* What follows `label` in `text`, or an empty string. */
static const char *after(const char *text, const char *label)
{
    const char *found = strstr(text, label);
    return found ? found + strlen(label) : "";
}

struct status read_status(pid_t tid)
{
    const char *text = read_thread_file(tid, "status");
    /* A thread that is exiting no longer has an address space to report on. */
    bool lives = *after(text, "\nVmSize:");
    return (struct status){
        .state = lives ? *after(text, "\nState:\t") : EXITED,
        .seccomp_mode = atoi(after(text, "\nSeccomp:")),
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
