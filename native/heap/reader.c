#include "reader.h"

#include "containers.h"

#include <signal.h>
#include <unistd.h>

// Fletcher's sums, in lanes that the compiler turns into vector additions. The second sum makes a word count
// differently in each place, so a pointer that has only moved is noticed too.
uint32_t checksum_of_page(const uint64_t *words)
{
    enum { LANES = 8 };
    uint64_t sums[LANES] = {0}, sums_of_sums[LANES] = {0}, checksum = 0;
    for (uint64_t i = 0; i < PAGE_WORDS; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            sums_of_sums[lane] += sums[lane] += words[i + lane];
    for (int lane = 0; lane < LANES; lane++)
        checksum = mix(mix(checksum + sums[lane]) + sums_of_sums[lane]);
    return checksum >> 32;
}

// It is called with the lock, and lets go of it meanwhile. The scan finds out for itself why a read was short.
static void read_next(struct reader *reader)
{
    struct chunk *chunk = &reader->chunks[reader->begun++ % CHUNKS];
    pthread_mutex_unlock(&reader->lock);
    ssize_t got = pread(reader->file, chunk->words, chunk->pages * PAGE, chunk->page * PAGE);
    chunk->pages_read = MAX(got, 0) / PAGE;
    for (uint64_t i = 0; i < chunk->pages_read; i++)
        chunk->checksums[i] = checksum_of_page(&chunk->words[i * PAGE_WORDS]);
    pthread_mutex_lock(&reader->lock);
    chunk->is_done = true;
    pthread_cond_signal(&reader->has_results);
}

static void *serve(void *argument)
{
    struct reader *reader = argument;
    pthread_mutex_lock(&reader->lock);
    while (!reader->must_end) {
        if (reader->begun < reader->ordered)
            read_next(reader);
        else
            pthread_cond_wait(&reader->has_orders, &reader->lock);
    }
    pthread_mutex_unlock(&reader->lock);
    return NULL;
}

struct reader *reader_start(struct work *work, int file)
{
    struct reader *reader = work_allocate(work, 1, sizeof *reader);
    reader->file = file;
    pthread_mutex_init(&reader->lock, NULL);
    pthread_cond_init(&reader->has_orders, NULL);
    pthread_cond_init(&reader->has_results, NULL);
    sigset_t all, before; // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&reader->thread, NULL, serve, reader);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure ? NULL : reader;
}

void reader_stop(struct reader *reader)
{
    pthread_mutex_lock(&reader->lock);
    reader->must_end = true;
    pthread_cond_signal(&reader->has_orders);
    pthread_mutex_unlock(&reader->lock);
    pthread_join(reader->thread, NULL);
}

void reader_order(struct reader *reader, uint64_t page, uint64_t pages)
{
    pthread_mutex_lock(&reader->lock);
    struct chunk *chunk = &reader->chunks[reader->ordered++ % CHUNKS];
    chunk->page = page, chunk->pages = pages, chunk->is_done = false;
    if (reader->ordered - reader->begun >= CHUNKS / 2) // waking it takes a third as long as reading a chunk
        pthread_cond_signal(&reader->has_orders);
    pthread_mutex_unlock(&reader->lock);
}

// It is called with the lock.
static const struct chunk *wait_for_next(struct reader *reader)
{
    const struct chunk *chunk = &reader->chunks[reader->taken++ % CHUNKS];
    while (!chunk->is_done) {
        if (reader->begun < reader->ordered)
            read_next(reader);
        else
            pthread_cond_wait(&reader->has_results, &reader->lock);
    }
    return chunk;
}

const struct chunk *reader_take(struct reader *reader)
{
    pthread_mutex_lock(&reader->lock);
    const struct chunk *chunk = wait_for_next(reader);
    pthread_mutex_unlock(&reader->lock);
    return chunk;
}

void reader_cancel(struct reader *reader)
{
    pthread_mutex_lock(&reader->lock);
    reader->ordered = reader->begun;
    while (reader->taken < reader->ordered)
        wait_for_next(reader);
    pthread_mutex_unlock(&reader->lock);
}
