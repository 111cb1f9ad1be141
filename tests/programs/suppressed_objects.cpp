// Leaks whose stacks have what C++ adds: inlined templates, the runtime library, constructors and clones.
// Every leak has a size of its own, by which tests recognise it.
#include <cstring>
#include <string>
#include <vector>

#define SEPARATE __attribute__((noipa))

static void *volatile last;
alignas(16) static char place[64];

SEPARATE void by_vector() { new (place) std::vector<char>(1001); }
SEPARATE void by_string(const char *) { (new (place) std::string)->reserve(1001), last = nullptr; }
SEPARATE void overloaded(int) { last = new char[1003]; }
SEPARATE void overloaded(int, int) { last = new char[1004]; }
static __attribute__((noinline)) void cloned(size_t size) { last = new (std::nothrow) char[size]; }

struct Widget {
    SEPARATE Widget() { last = new char[1006]; }
};

// Overwrites the pointers that the calls have left behind.
SEPARATE void wipe()
{
    char stack[1 << 16];
    explicit_bzero(stack, sizeof stack);
    explicit_bzero(place, sizeof place);
    last = nullptr;
}

int main()
{
    by_vector();
    by_string("");
    overloaded(0);
    overloaded(0, 0);
    cloned(1005);
    Widget widget;
    wipe();
}
