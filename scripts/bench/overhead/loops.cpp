// Usage: loops KIND THREADS. Prints its pid; then, for each number of seconds that it reads, works that long
// and prints how many steps it made. For a negative number, it leaks so many blocks instead.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <map>
#include <thread>
#include <utility>
#include <vector>

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

static void *used(void *block) { asm volatile("" : "+r"(block) : : "memory"); return block; }

// About the microsecond that a schedd spends between two allocations.
static void think()
{
    unsigned long state = 1;
    for (int i = 0; i < 1000; i++)
        asm volatile("imul %0, %0" : "+r"(state));
}

template <int N> __attribute__((noipa)) void *site() { return used(malloc(32 + N)); }
template <int... N> auto sites_of(std::integer_sequence<int, N...>) { return std::vector<void *(*)()>{site<N>...}; }
static const auto sites = sites_of(std::make_integer_sequence<int, 1000>());

static void through_malloc() { for (int i = 0; i < 1000; i++) free(used(malloc(64))); }
static void through_new() { for (int i = 0; i < 1000; i++) operator delete(used(operator new(64))); }

static void large_blocks()
{
    for (int i = 0; i < 1000; i++, think())
        free(used(malloc(1 << (16 + i % 8))));
}

// Every site's blocks live for about a second, so every site is promoted.
static void survivors()
{
    static std::vector<void *> ring(1'000'000);
    static size_t next;
    for (auto allocate : sites) {
        free(std::exchange(ring[next++ % ring.size()], allocate()));
        think();
    }
}

static void bursts()
{
    for (int i = 0; i < 100; i++)
        survivors();
    std::this_thread::sleep_for(900ms);
}

// One in a while is leaked, so that system calls are traced.
static void descriptors()
{
    static Clock::time_point next_leak;
    for (int i = 0; i < 100; i++)
        close(open("/dev/null", O_RDONLY));
    if (Clock::now() > next_leak && open("/dev/null", O_RDONLY) >= 0)
        next_leak = Clock::now() + 200ms;
}

int main(int, char **arguments)
{
    std::map<std::string, void (*)()> kinds = {
        {"malloc", through_malloc}, {"new", through_new}, {"large", large_blocks},
        {"survivors", survivors},   {"bursts", bursts},   {"descriptors", descriptors},
    };
    auto step = kinds.at(arguments[1]);
    std::cout << "pid " << getpid() << std::endl;
    for (double seconds; std::cin >> seconds;) {
        for (int i = 0; i < -seconds; i++)
            sites[i % sites.size()]();
        std::atomic<long> steps = 0;
        auto work = [&, end = Clock::now() + seconds * 1s] {
            long mine = 0;
            for (; Clock::now() < end; mine++)
                step();
            steps += mine;
        };
        std::vector<std::thread> others;
        for (int i = 1; i < atoi(arguments[2]); i++)
            others.emplace_back(work);
        work();
        for (auto &thread : others)
            thread.join();
        std::cout << "steps " << steps << std::endl;
    }
}
