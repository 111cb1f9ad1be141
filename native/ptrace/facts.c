#include "facts.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "failure.h"
#include "input.h"
#include "thread_report.h"

#define CREATE_ITERATOR 33   /* BPF_ITER_CREATE, which old headers lack */
#define NO_TIMEOUT INT64_MAX /* the kernel's MAX_SCHEDULE_TIMEOUT */

static const struct {
    uint64_t frozen, c_library_start, c_library_end;
    int64_t iterator; /* the descriptor of the link of bpf/threads.bpf.c, or -1 */
} *facts;

static struct thread_facts *known;
static size_t known_count;

bool target_is_frozen(void) { return facts->frozen; }

bool is_in_c_library(uint64_t code) { return code >= facts->c_library_start && code < facts->c_library_end; }

const struct thread_facts *facts_of(pid_t tid)
{
    for (size_t i = 0; i < known_count; i++)
        if (known[i].tid == tid)
            return &known[i];
    return NULL;
}

static void note(const struct thread_summary *summary)
{
    const struct thread_facts *old = facts_of(summary->tid);
    size_t index = old ? (size_t)(old - known) : known_count++;
    must((known = realloc(known, known_count * sizeof *known)), "memory");
    struct user_regs_struct registers; /* which begins as the kernel's own does */
    memcpy(&registers, summary->registers, sizeof summary->registers);
    known[index] = (struct thread_facts){
        .tid = summary->tid,
        .rseq_area = summary->rseq_area,
        .socket_inode = summary->socket_inode,
        .socket_traits = (summary->socket_type == SOCK_STREAM ? STREAM : 0) |
                         (summary->receive_timeout != NO_TIMEOUT ? RECEIVE_TIMEOUT : 0) |
                         (summary->send_timeout != NO_TIMEOUT ? SEND_TIMEOUT : 0) |
                         (summary->low_water > 1 ? LOW_WATER_MARK : 0),
        .last_call = call_in(&registers),
    };
}

/* The kernel may end a read in the middle of a report. */
static bool read_report(int reports, struct thread_report *report)
{
    size_t filled = 0;
    for (ssize_t length = 1; filled < sizeof *report && length > 0; filled += length > 0 ? length : 0)
        length = read(reports, (char *)report + filled, sizeof *report - filled);
    return filled == sizeof *report;
}

void refresh_facts(pid_t tid)
{
    uint32_t link_and_flags[2] = {facts->iterator, 0};
    int reports = facts->iterator < 0 ? -1 : syscall(SYS_bpf, CREATE_ITERATOR, link_and_flags, sizeof link_and_flags);
    for (struct thread_report report; reports >= 0 && read_report(reports, &report);) {
        bool found = (pid_t)report.summary.tid == tid;
        if (found || tid == ALL_THREADS)
            note(&report.summary);
        if (found)
            break;
    }
    close(reports);
}

void read_facts(int file)
{
    facts = read_input(file, NULL);
    refresh_facts(ALL_THREADS);
}
