// Prints, on request, an address inside a call in each of several kinds of function.
#include <cstdio>
#include <cstdlib>
#include <new>
#include <vector>

static void *last_call;
long tally[4];

__attribute__((noipa)) void *operator new(std::size_t size)
{
    last_call = static_cast<char *>(__builtin_return_address(0)) - 1;
    return std::malloc(size);
}
__attribute__((noipa)) void operator delete(void *block) noexcept { std::free(block); }
__attribute__((noipa)) void operator delete(void *block, std::size_t) noexcept { std::free(block); }

namespace queue {
struct Job {
    __attribute__((always_inline)) void reserve() { slot = new int(1); } // line:reserve
    int *volatile slot;
};

static inline __attribute__((always_inline)) void prepare(Job &job)
{
    job.reserve(); // line:prepare
}

__attribute__((noipa)) void submit(int)
{
    Job job;
    prepare(job); // line:submit
}
} // namespace queue

__attribute__((noipa)) static void hidden()
{
    queue::Job job;
    job.reserve();
}

__attribute__((noipa)) void collect(std::vector<long> &numbers)
{
    numbers.reserve(100); // line:collect
    tally[1]++;
}

int main()
{
    char line[64];
    std::puts("ready");
    while (std::fflush(stdout) == 0 && std::fgets(line, sizeof line, stdin)) {
        std::vector<long> numbers;
        if (line[0] == 's')
            queue::submit(1);
        else if (line[0] == 'h')
            hidden();
        else
            collect(numbers);
        std::printf("%p\n", line[0] == 't' ? &tally[1] : last_call);
    }
}
