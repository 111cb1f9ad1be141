// Holds amounts that it knows. Says `ready`, then answers each request with one line.
//   mix SECONDS     200 sites of very different rates, sizes and survival; answers with the bytes of each
//   own SECONDS     leaks 500 B/s beside full-speed churn; answers with the bytes a second that it churned
//   shared SECONDS  the same, but leak and churn have one call site, stack depth and size
//   flood BLOCKS
//   stacks COUNT    one block at each
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <thread>
#include <utility>
#include <vector>

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;
#define SITE __attribute__((noipa)) void *

constexpr int SITES = 200;
static void *used(void *block) { asm volatile("" : "+r"(block) : : "memory"); return block; }

template <int N> SITE site(size_t size) { return used(malloc(size)); }
template <int... N> auto sites_of(std::integer_sequence<int, N...>) { return std::vector<void *(*)(size_t)>{site<N>...}; }

static void mix(Clock::time_point end)
{
    auto sites = sites_of(std::make_integer_sequence<int, SITES>());
    std::mt19937 random(1);
    std::vector<double> rates;
    for (int i = 0; i < SITES; i++)
        rates.push_back(1.0 / (1 + i * 37 % SITES));
    std::discrete_distribution<int> pick(rates.begin(), rates.end());
    std::vector<long> held(SITES);
    while (Clock::now() < end) {
        int i = pick(random);
        size_t size = (16 << i % 5) + random() % 16;
        void *block = sites[i](size);
        // One site in ten keeps every block, and one in ten a quarter of them.
        if (i % 20 < 2 || (i % 20 < 4 && random() % 4 == 0))
            held[i] += size;
        else
            free(block);
        for (int step = 0; step < 1000; step++)
            asm volatile("imul %0, %0" : "+r"(size));
    }
    for (long bytes : held)
        std::cout << bytes << ' ';
}

SITE allocate() { return used(malloc(50)); }
SITE churn() { free(allocate()); return used(0); }
SITE leak_shared() { return used(allocate()); }
SITE leak_own() { return used(malloc(50)); }

static void beside_churn(void *(*leak)(), double seconds)
{
    long calls = 0;
    auto next = Clock::now();
    for (auto end = next + seconds * 1s; next < end; next += 100ms, leak())
        for (; Clock::now() < next; calls += 1000)
            for (int i = 0; i < 1000; i++)
                churn();
    std::cout << long(50 * calls / seconds);
}

SITE branch(long path, int depth);
SITE left(long path, int depth) { return used(branch(path, depth)); }
SITE right(long path, int depth) { return used(branch(path, depth)); }
SITE branch(long path, int depth) { return used(!depth ? malloc(8) : (path & 1 ? left : right)(path / 2, depth - 1)); }

int main()
{
    std::cout << "ready" << std::endl;
    std::string request;
    for (long amount; std::cin >> request >> amount; std::cout << std::endl) {
        if (request == "mix")
            mix(Clock::now() + amount * 1s);
        if (request == "own" || request == "shared")
            beside_churn(request == "own" ? leak_own : leak_shared, amount);
        for (long i = 0; request == "flood" && i < amount; i++)
            leak_own();
        for (long i = 0; request == "stacks" && i < amount; i++, std::this_thread::sleep_for(100us))
            branch(i, std::ceil(std::log2(amount)));
    }
}
