#include "facts.h"

#include <stdlib.h>

#include "input.h"

static const struct {
    uint64_t frozen, c_library_start, c_library_end, thread_count;
    struct thread_facts threads[]; /* by id */
} *facts;

void read_facts(int file) { facts = read_input(file, NULL); }

bool target_is_frozen(void) { return facts->frozen; }

bool is_in_c_library(uint64_t code) { return code >= facts->c_library_start && code < facts->c_library_end; }

static int compare_ids(const void *tid, const void *thread)
{
    return *(const pid_t *)tid - (pid_t)((const struct thread_facts *)thread)->tid;
}

const struct thread_facts *facts_of(pid_t tid)
{
    return bsearch(&tid, facts->threads, facts->thread_count, sizeof *facts->threads, compare_ids);
}
