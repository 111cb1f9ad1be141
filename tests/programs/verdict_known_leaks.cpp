// Three leaks of different sizes, for comparing suppressions with the tools that define them.
#include <cstdlib>

static void *volatile last;
#define LEAK(expression) (last = (expression), last = nullptr)

namespace net {
__attribute__((noipa)) void connect(int) { LEAK(new char[1000]); }
}
extern "C" __attribute__((noipa)) void read_read() { LEAK(malloc(200)); }
extern "C" __attribute__((noipa)) void parse() { LEAK(malloc(30)); }
extern "C" __attribute__((noipa)) void serve() {
    net::connect(1);
    parse();
    last = nullptr;
}

int main() {
    serve();
    read_read();
    last = nullptr;
}
