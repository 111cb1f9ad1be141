#include "permits.h"

#include <errno.h>

#include "failure.h"
#include "input.h"
#include "sandbox.h"
#include "threads.h"

void require_permits(int request, long patience)
{
    size_t bytes;
    const struct planned_call *calls = read_input(request, &bytes);
    stop_threads(patience);
    for (const struct thread *thread = threads; thread < threads + thread_count; thread++) {
        if (thread->phase == LEFT_ASLEEP && thread->seccomp_mode)
            fail("asleep", EAGAIN); /* only a stopped thread shows its filters */
        for (size_t i = 0; thread->phase == STOPPED && i < bytes / sizeof *calls; i++)
            require_allowed(thread->tid, thread->seccomp_mode, &calls[i]);
    }
}
