/* What kind of file a thread's descriptor leads to. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

enum file_kind {
    STORED_FILE, /* of a file system, which may be FUSE or NFS; or a file that cannot be looked at */
    EVENT_FILE,  /* an eventfd, timerfd, signalfd, inotify, or a device that is no terminal */
    PIPE,
    TERMINAL,
    SOCKET,
    UNKNOWN_SOCKET, /* one whose options only BPF could have read */
};

struct file {
    enum file_kind kind;
    unsigned traits; /* of facts.h. A terminal's VTIME and VMIN count as a timeout and a low water mark. */
};

struct file examine_file(pid_t tid, int descriptor);
bool is_nonblocking(pid_t tid, int descriptor);
