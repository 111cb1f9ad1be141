// Churns flat out, and leaks beside it. Each request is answered with the allocations made meanwhile.
//   rare SECONDS          a FILE and an object once a second, of the churn's size and stack depth
//   spread SECONDS        at 16 sites, with rates that span a factor of 16
//   flood BLOCKS          as fast as it can
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <utility>

#define SITE __attribute__((noipa)) void

struct Object { char bytes[48]; };
void *volatile kept;
long allocations;

SITE churn_objects() { auto *object = new Object; kept = object; delete object; }
SITE churn_file_sized() { kept = malloc(472); free(kept); }
SITE churn_files() { FILE *file = fopen("/dev/null", "r"); kept = file; fclose(file); }
SITE leak_object() { kept = new Object; }
SITE leak_file() { kept = fdopen(STDIN_FILENO, "r"); }
SITE leak_flood() { kept = malloc(8); }

template <int N> SITE leak_spread() { for (int i = 0; i <= N; i++) kept = malloc(64); }
template <int... N> void leak_everywhere(std::integer_sequence<int, N...>) { (leak_spread<N>(), ...); }

inline __attribute__((always_inline)) void churn_for(std::chrono::microseconds span)
{
    for (auto end = std::chrono::steady_clock::now() + span; std::chrono::steady_clock::now() < end;) {
        for (int i = 0; i < 1000; i++) {
            churn_objects();
            churn_file_sized();
        }
        churn_files();
        allocations += 2000;
    }
}

int main()
{
    std::cout << "ready" << std::endl;
    std::string request;
    for (long amount; std::cin >> request >> amount; std::cout << std::exchange(allocations, 0) << std::endl) {
        for (long i = 0; request == "rare" && i < amount; i++) {
            churn_for(std::chrono::seconds(1));
            leak_object();
            leak_file();
        }
        for (long i = 0; request == "spread" && i < amount * 200; i++) {
            churn_for(std::chrono::milliseconds(5));
            leak_everywhere(std::make_integer_sequence<int, 16>());
        }
        for (long i = 0; request == "flood" && i < amount; i++)
            leak_flood();
    }
}
