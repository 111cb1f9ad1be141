#include "files.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include "facts.h"
#include "tasks.h"

/* Major device numbers, from the kernel's devices.txt. */
enum { CONSOLE_OR_SERIAL = 4, TERMINAL_ALIAS = 5, FIRST_PSEUDO = 136, LAST_PSEUDO = 143, USB_MODEM = 166, USB_SERIAL = 188 };

/* The target has it open, so our opening and closing it is neither the first nor the last, and changes nothing. */
static unsigned terminal_traits(pid_t tid, const char *name)
{
    struct termios modes;
    int terminal = open_thread_file(tid, name, O_RDONLY | O_NOCTTY | O_NONBLOCK);
    bool known = terminal >= 0 && tcgetattr(terminal, &modes) == 0;
    close(terminal);
    if (!known)
        return RECEIVE_TIMEOUT;
    if (modes.c_lflag & ICANON)
        return 0;
    return (modes.c_cc[VTIME] ? RECEIVE_TIMEOUT : 0) | (modes.c_cc[VMIN] > 1 ? LOW_WATER_MARK : 0);
}

static struct file examine_device(pid_t tid, const char *name, unsigned major)
{
    if (major == TERMINAL_ALIAS) /* /dev/tty or /dev/ptmx: opening it would give us another terminal */
        return (struct file){TERMINAL, 0};
    if (major == CONSOLE_OR_SERIAL || major == USB_MODEM || major == USB_SERIAL ||
        (major >= FIRST_PSEUDO && major <= LAST_PSEUDO))
        return (struct file){TERMINAL, terminal_traits(tid, name)};
    return (struct file){EVENT_FILE, 0};
}

struct file examine_file(pid_t tid, int descriptor)
{
    char name[32];
    snprintf(name, sizeof name, "fd/%d", descriptor);
    struct statx about;
    if (!stat_thread_file(tid, name, &about))
        return (struct file){STORED_FILE, 0};
    const struct thread_facts *facts = facts_of(tid);
    switch (about.stx_mode & S_IFMT) {
    case 0: return (struct file){EVENT_FILE, 0};
    case S_IFIFO: return (struct file){PIPE, 0};
    case S_IFCHR: return examine_device(tid, name, about.stx_rdev_major);
    case S_IFSOCK:
        if (facts && facts->socket_inode == about.stx_ino)
            return (struct file){SOCKET, facts->socket_traits};
        return (struct file){UNKNOWN_SOCKET, STREAM | RECEIVE_TIMEOUT | SEND_TIMEOUT};
    default: return (struct file){STORED_FILE, 0};
    }
}

bool is_nonblocking(pid_t tid, int descriptor)
{
    char name[32];
    snprintf(name, sizeof name, "fdinfo/%d", descriptor);
    return strtol(text_after(read_thread_file(tid, name), "\nflags:"), NULL, 8) & O_NONBLOCK;
}
