#include "breakpoints.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define INT3 0xcc

static struct breakpoint {
    uint64_t address, offset;
    int file; /* the path that leaktop gave does not outlast leaktop */
    bool is_lifted;
    unsigned char original, placed[16]; /* enough to tell if another library has taken this one's place */
} breakpoints[MOST_PROBES];
static int count, memory = -1;

void note_breakpoint(int thread_directory, uint64_t address, const char *path, uint64_t offset)
{
    if (address && memory < 0)
        memory = openat(thread_directory, "mem", O_RDWR);
    struct breakpoint *next = &breakpoints[count];
    *next = (struct breakpoint){.address = address, .offset = offset};
    /* One that is there already is another tool's, or our own twice. */
    if (address && pread(memory, &next->original, 1, address) == 1 && next->original != INT3) {
        next->file = open(path, O_PATH);
        count++;
    }
}

void confirm_breakpoints(void)
{
    for (struct breakpoint *each = breakpoints; each < breakpoints + count; each++)
        if (pread(memory, each->placed, sizeof each->placed, each->address) != sizeof each->placed)
            each->placed[0] = 0;
}

static bool is_in_place(const struct breakpoint *breakpoint)
{
    unsigned char now[sizeof breakpoint->placed];
    return breakpoint->placed[0] == INT3 && pread(memory, now, sizeof now, breakpoint->address) == sizeof now &&
           !memcmp(now, breakpoint->placed, sizeof now);
}

void lift_breakpoints(void)
{
    /* All are looked at first, as neighbours overlap. The kernel will get to any that cannot be written. */
    for (struct breakpoint *each = breakpoints; each < breakpoints + count; each++)
        each->is_lifted = is_in_place(each);
    for (struct breakpoint *each = breakpoints; each < breakpoints + count; each++)
        each->is_lifted = each->is_lifted && pwrite(memory, &each->original, 1, each->address) == 1;
}

void return_breakpoints(int (*open_uprobe)(const char *path, uint64_t offset))
{
    for (struct breakpoint *each = breakpoints; each < breakpoints + count; each++) {
        char path[32];
        snprintf(path, sizeof path, "/proc/self/fd/%d", each->file);
        if (each->is_lifted)
            close(open_uprobe(path, each->offset));
    }
}
