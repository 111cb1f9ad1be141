#include "breakpoints.h"

#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#define INT3 0xcc

static struct breakpoint {
    uint64_t address;
    unsigned char original, placed[16]; /* enough to tell if another library has taken this one's place */
} breakpoints[MOST_PROBES];
static int count, memory = -1;

void note_breakpoint(int thread_directory, uint64_t address)
{
    if (address && memory < 0)
        memory = openat(thread_directory, "mem", O_RDWR);
    struct breakpoint *next = &breakpoints[count];
    next->address = address;
    /* One that is there already is another tool's, or our own twice. */
    count += address && pread(memory, &next->original, 1, address) == 1 && next->original != INT3;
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
    bool in_place[MOST_PROBES]; /* looked at first, as neighbours overlap */
    for (int i = 0; i < count; i++)
        in_place[i] = is_in_place(&breakpoints[i]);
    for (int i = 0; i < count; i++)
        if (in_place[i] && pwrite(memory, &breakpoints[i].original, 1, breakpoints[i].address) != 1)
            return; /* the kernel will get to them */
}
