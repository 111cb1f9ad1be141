// A small daemon with two losses and a hoard, among three things that only look like leaks.
// It prints "ready" once it runs, and ends when its standard input closes.

#include "query.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The real thing is spread over many files, which keeps the compiler from merging its functions.
#define SEPARATE __attribute__((noinline))

enum {
    TICK_MILLISECONDS = 10,
    REQUESTS_PER_TICK = 200,
    TICKS_PER_QUERY = 5,
    TICKS_PER_POLL = 50,
    CACHED_SESSIONS = 300,
    CONFIGURATION_BYTES = 2 << 20,
};

// A full cache, and no leak: it grows for three seconds, then drops an entry for each one it takes.
class SessionCache {
public:
    SEPARATE void remember(unsigned id)
    {
        Session *&slot = sessions[id % CACHED_SESSIONS];
        delete slot;
        slot = new Session;
        memset(slot->key, id, sizeof slot->key);
    }

private:
    struct Session {
        char key[2000];
    };
    Session *sessions[CACHED_SESSIONS] = {};
};

// A loss: every poll wraps the same descriptor in a new FILE, and none is ever closed.
class LogReader {
public:
    explicit LogReader(int descriptor) : descriptor(descriptor) {}

    SEPARATE void poll()
    {
        if (reopen())
            polls++;
    }

private:
    SEPARATE bool reopen()
    {
        log = fdopen(descriptor, "r");
        return log != nullptr;
    }

    int descriptor;
    FILE *log = nullptr;
    long polls = 0;
};

// A hoard: every record can still be reached, but none is ever dropped.
class JobHistory {
public:
    SEPARATE void append(unsigned id)
    {
        newest = new Record{newest, {}};
        snprintf(newest->summary, sizeof newest->summary, "job %u.0 completed", id);
    }

private:
    struct Record {
        Record *older;
        char summary[240];
    };
    Record *newest = nullptr;
};

SessionCache sessionCache;
JobHistory jobHistory;
char *configuration;
// In .data: without one, valgrind 3.19 may not read the symbols.
char logPath[] = "/dev/null";

class Daemon {
public:
    explicit Daemon(int log) : reader(log) {}

    SEPARATE void run()
    {
        for (unsigned tick = 0; waitForTick(); tick++) {
            for (unsigned request = 0; request < REQUESTS_PER_TICK; request++)
                handleRequest(request);
            sessionCache.remember(tick);
            if (tick % TICKS_PER_QUERY == 0) {
                running += queue.query(tick);
                jobHistory.append(tick);
            }
            if (tick % TICKS_PER_POLL == 0)
                reader.poll();
        }
    }

private:
    struct Request {
        char *body;
        size_t length;
    };

    // Any input completes the start-up, which leaktop can thus be there to see.
    bool waitForTick()
    {
        pollfd input = {STDIN_FILENO, POLLIN, 0};
        char ignored[256];
        if (::poll(&input, 1, TICK_MILLISECONDS) <= 0)
            return true;
        if (!configuration)
            loadConfiguration();
        return read(STDIN_FILENO, ignored, sizeof ignored) > 0;
    }

    // Not a leak: large and never freed, but allocated once.
    SEPARATE void loadConfiguration()
    {
        configuration = static_cast<char *>(malloc(CONFIGURATION_BYTES));
        if (configuration)
            memset(configuration, '#', CONFIGURATION_BYTES);
    }

    // Not a leak: nearly all of the daemon's allocations, each freed at once.
    SEPARATE void handleRequest(unsigned id)
    {
        Request *request = new Request;
        request->length = 16 + id % 500;
        request->body = static_cast<char *>(malloc(request->length));
        if (request->body)
            memset(request->body, id, request->length);
        free(request->body);
        delete request;
    }

    LogReader reader;
    QueueClient queue;
    long running = 0;
};

int main()
{
    int log = open(logPath, O_RDONLY);
    if (log < 0) {
        perror(logPath);
        return 1;
    }
    Daemon daemon(log);
    puts("ready");
    fflush(stdout);
    daemon.run();
    return 0;
}
