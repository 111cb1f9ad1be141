// Structures that a search can enter by more than one way, of which only one names their holder.
#include <string>
#include <unordered_map>
#include <vector>

#include "scan.h"

// The tasks form a ring, and a variable points into it. But the registry is what holds them.
struct Task {
    virtual ~Task() {}
    Task *next = this, *previous = this;
    std::string name = std::string(100, 'n');
};

Task *current_task;
struct Registry {
    long version = 1;
    std::unordered_map<long, Task *> tasks;
} *registry;

// A pool whose chunks double, so that no two have one size.
struct Chunk {
    Chunk *next;
    size_t used, size;
} *pool;

// A tree of pools, of which some have a variable. Each has a list of further blocks.
struct Block {
    struct Context *context;
    Block *previous, *next;
};

struct Context {
    long magic;
    Context *parent, *first_child, *previous, *next;
    Block *blocks;
    Block own;
} *error_context, *query_context, *top_context;

// A ring whose header is a block of the same size as its nodes.
struct Links {
    Links *next, *previous;
} *waiters;

struct Waiter {
    long id;
    Links links;
};

// Each job has a buffer, and only one in the middle is large.
struct Job {
    long id = 0;
    std::string errors = std::string(9000, 'e');
};

std::vector<Job *> jobs, recycled_jobs;

static Context *new_context(Context *parent)
{
    Context *context = (Context *)calloc(1, 8192);
    *context = {1, parent, nullptr, nullptr, parent ? parent->first_child : nullptr, &context->own, {context, 0, 0}};
    if (context->next)
        context->next->previous = context;
    return parent ? parent->first_child = context : context;
}

static void add_block(Context *context, size_t size)
{
    Block *block = (Block *)calloc(1, size);
    *block = {context, nullptr, context->blocks};
    context->blocks = context->blocks->previous = block;
}

__attribute__((noipa)) static void fill()
{
    registry = new Registry;
    for (long id = 0; id < 2000; id++) {
        Task *task = registry->tasks[id] = new Task;
        if (current_task) {
            task->previous = current_task, task->next = current_task->next;
            current_task->next = current_task->next->previous = task;
        }
        current_task = task;
    }

    for (size_t size = 9000; size < 2 << 20; size *= 2) {
        Chunk *chunk = (Chunk *)calloc(1, size);
        *chunk = {pool, size / 2, size};
        pool = chunk;
    }

    waiters = new Links;
    *waiters = {waiters, waiters};
    for (long id = 0; id < 1000; id++) {
        Waiter *waiter = new Waiter{id, {waiters, waiters->previous}};
        waiters->previous = waiters->previous->next = &waiter->links;
    }

    for (int i = 0; i < 20; i++)
        jobs.push_back(new Job);
    jobs[5]->errors.reserve(4 << 20);
    jobs[5]->errors.resize(600000, 'e');

    for (int i = 0; i < 20; i++)
        recycled_jobs.push_back(new Job);
    recycled_jobs[5]->errors.reserve(4 << 20);
    void **spare_room = (void **)(recycled_jobs[5]->errors.data() + (1 << 20));
    for (int i = 0; i < 100; i++)
        spare_room[i] = calloc(1, 10000);

    top_context = new_context(nullptr);
    error_context = new_context(top_context);
    for (int i = 0; i < 6; i++) {
        query_context = new_context(top_context);
        for (int j = 0; j < 8; j++)
            new_context(new_context(query_context));
    }
    for (size_t size = 16384; size <= 4 << 20; size *= 2)
        add_block(top_context, size);
}

int main()
{
    fill();
    scrub();
    say("ready");
    hear();
}
