// Holds blocks in every awkward way, and loses some of known types. Each line of input loses and holds more.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <vector>

#include "scan.h"

#define APART __attribute__((noipa))

namespace shop {
struct Priced {
    virtual ~Priced() {}
    long price = 0;
};
struct Named {
    virtual ~Named() {}
    char name[40] = "hunter2-secret";
};
struct Article : Priced, Named {};
struct Receipt : Named {
    void *lines = calloc(1, 1000);
};
template <class T> struct Ring {
    virtual ~Ring() {}
    Ring *next = this;
};
struct Entry {
    virtual ~Entry() {}
    char text[300] = {};
};
struct Registry {
    virtual ~Registry() {}
    std::vector<Entry *> entries;
};
Registry *registry;
}
using namespace shop;

static void *volatile held[8];
std::string *text;
std::shared_ptr<Article> shared;
std::map<int, std::string> *tree;

APART static void hold_awkwardly()
{
    held[0] = new Article[7];                      // behind a cookie
    held[1] = static_cast<Named *>(new Article);   // by its second base
    held[2] = (char *)calloc(1, 72) + 72;          // by its end
    held[3] = (char *)calloc(1, 72) + 1;           // with a tag in the low bits
    held[4] = (char *)calloc(1, 72) + (5ul << 56); // and in the high bits
    held[5] = aligned_alloc(1 << 16, 1 << 20);
    held[6] = fopen("/dev/null", "w");
    text = new std::string(500, 'x'); // the old ABI points behind a header
    shared = std::make_shared<Article>();
    tree = new std::map<int, std::string>;
    for (int key = 0; key < 50; key++)
        (*tree)[key] = std::string(100, 'y');

    epoll_event event = {EPOLLIN, {calloc(1, 72)}};
    int pipe_ends[2];
    if (pipe(pipe_ends) || epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, pipe_ends[0], &event))
        abort();

    void **sealed = (void **)mmap(nullptr, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *sealed = calloc(1, 72);
    mprotect(sealed, 4096, PROT_NONE);

    int sparse = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void **reserved = (void **)mmap(nullptr, 40ul << 30, PROT_READ | PROT_WRITE, sparse, -1, 0);
    reserved[(35ul << 30) / 8] = calloc(1, 72);

    char *stack = (char *)(held[7] = calloc(1, 5 * 4096)); // a coroutine's, with a guard page
    mprotect((void *)((uintptr_t)stack / 4096 * 4096 + 8192), 4096, PROT_NONE);
    registry = new Registry;
    registry->entries.reserve(1000);
}

APART static void lose_receipt() { escape(new Receipt); }
APART static void lose_file() { escape(fopen("/dev/null", "w")); }
APART static void add_entry() { registry->entries.push_back(new Entry); }
APART static void add_to_list(void **list)
{
    void **link = (void **)calloc(1, 200);
    *link = *list;
    *list = link;
}

APART static void lose_ring()
{
    Ring<int> *first = new Ring<int>, *second = new Ring<int>, *third = new Ring<int>;
    first->next = second, second->next = third, third->next = first;
    escape(first);
    Ring<long> *ring[3] = {new Ring<long>, new Ring<long>, new Ring<long>}; // the last leads into a cycle
    std::sort(ring, ring + 3);
    ring[0]->next = ring[1], ring[1]->next = ring[0], ring[2]->next = ring[1];
    escape(ring[2]);
}

int main()
{
    void *list = nullptr;
    fputs("", stderr);
    setvbuf(stdin, nullptr, _IOFBF, 0); // these two get buffers
    setvbuf(stdout, nullptr, _IOFBF, 0);
    hold_awkwardly();
    lose_ring();
    for (const char *answer = "ready";; answer = "done") {
        for (int i = 0; i < 5; i++) {
            lose_receipt();
            lose_file();
            add_entry();
            add_to_list(&list);
        }
        scrub();
        say("%s", answer);
        hear();
    }
}
