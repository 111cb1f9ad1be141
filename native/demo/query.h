// The demo's shared library: a client for a job queue.
#pragma once

#include <stddef.h>

// Declared here so that the demo builds without a C++ library's headers. The host's libstdc++ defines them.
void *operator new(size_t size);
void operator delete(void *block) noexcept;

struct JobAd {
    int cluster;
    int status;
    char attributes[1016];
};

class QueueClient {
public:
    // Returns how many jobs are running.
    int query(int cluster);

private:
    JobAd *fetchAd(int cluster);

    int queries = 0;
};
