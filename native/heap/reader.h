// A second thread that reads a long stretch of a process ahead of the scan, and checksums its pages.
//
// The scan orders chunks in the order in which it will need them, and takes them in that order. Whichever thread
// has nothing else to do reads the next. The second thread touches nothing but the chunks.
#pragma once

#include "work.h"

#include <pthread.h>

#define PAGE 4096ull
#define PAGE_WORDS (PAGE / 8)

enum {
    CHUNK_PAGES = 32, // beyond this, the cost of the system call no longer shows
    KEPT_CHUNKS = 2,  // stay good after they were taken, since an allocator looks a little way back
    CHUNKS = 12,      // enough that the second thread seldom has to be woken
};

struct chunk {
    uint64_t page, pages; // as ordered
    uint64_t pages_read;
    bool is_done;
    uint32_t checksums[CHUNK_PAGES];
    _Alignas(16) uint64_t words[CHUNK_PAGES * PAGE_WORDS];
};

struct reader {
    int file;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_orders, has_results;
    bool must_end;
    uint64_t taken, begun, ordered; // counts of chunks, each at least the one before
    struct chunk chunks[CHUNKS];
};

uint32_t checksum_of_page(const uint64_t *words);

// NULL if there can be no thread.
struct reader *reader_start(struct work *work, int file);
// It must come before the work's memory is released.
void reader_stop(struct reader *reader);

// The chunk that the next order would overwrite, or NULL if no more can be ordered yet.
static inline const struct chunk *reader_vacancy(const struct reader *reader)
{
    return reader->ordered - reader->taken < CHUNKS - KEPT_CHUNKS ? &reader->chunks[reader->ordered % CHUNKS] : NULL;
}

// The one that would be taken next, or NULL. Only what was ordered may be looked at yet.
static inline const struct chunk *reader_next(const struct reader *reader)
{
    return reader->taken < reader->ordered ? &reader->chunks[reader->taken % CHUNKS] : NULL;
}

void reader_order(struct reader *reader, uint64_t page, uint64_t pages);
const struct chunk *reader_take(struct reader *reader);
// Drops what has been ordered.
void reader_cancel(struct reader *reader);
