/* What /proc cannot tell cheaply or at all. It comes from tracer/target/stop_facts.py, and from BPF. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "system_call.h"

enum { STREAM = 1, RECEIVE_TIMEOUT = 2, SEND_TIMEOUT = 4, LOW_WATER_MARK = 8 };

struct thread_facts {
    pid_t tid;
    uint64_t rseq_area;
    uint64_t socket_inode, socket_traits; /* of the socket that last_call is on, if any */
    struct system_call last_call;
};

void read_facts(int file);
bool target_is_frozen(void);
bool is_in_c_library(uint64_t code);
/* NULL for a new thread, and for all where BPF cannot be used. */
const struct thread_facts *facts_of(pid_t tid);
/* Asks BPF again, which takes a look at every task of the host. It spoils what facts_of has given. */
#define ALL_THREADS 0
void refresh_facts(pid_t tid);
