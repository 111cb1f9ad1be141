// Does what each line tells it to, and answers "ok". Most of it is awkward for a tracer.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

#define REQUIRE(condition) ((condition) ? void() : (dprintf(1, "broken: %s\n", #condition), _exit(1)))
#define SITE extern "C" __attribute__((noinline, noipa))

static void *volatile kept;
static char line[512];
static const char *argument;
static void serve();

static void say(const char *text) { REQUIRE(write(1, text, strlen(text)) > 0); }

// Answers the command in hand, and takes the next ones from wherever we now are.
static void serve_from_here()
{
    say("ok\n");
    serve();
}

static void in_thread(void *(*work)(void *), void *given = nullptr)
{
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 16);
    pthread_attr_setdetachstate(&small, PTHREAD_CREATE_DETACHED);
    REQUIRE(!pthread_create(&thread, &small, work, given));
}

SITE void leak_plainly()
{
    for (int i = 0; i < 10; i++)
        kept = malloc(1000);
}

SITE void leak_nested()
{
    void *volatile nothing = nullptr;
    kept = realloc(nothing, 1000);
    kept = new char[1000];
    kept = malloc(1 << 26);
}

// ---- Leaving functions by other ways than a return ----

static jmp_buf landing;
static volatile size_t too_much = size_t(1) << 60;

SITE void throw_bad_alloc()
{
    int caught = 0;
    for (int i = 0; i < 5; i++) {
        try {
            kept = i % 2 ? operator new[](too_much) : operator new(too_much, std::align_val_t(64));
        } catch (const std::bad_alloc &) {
            caught++;
        }
        REQUIRE(!operator new(too_much, std::nothrow));
    }
    REQUIRE(caught == 5);
}

SITE void jump_out_of_new()
{
    std::set_new_handler([] { longjmp(landing, 1); });
    if (!setjmp(landing))
        REQUIRE(!(kept = operator new(too_much)));
    std::set_new_handler(nullptr);
}

static ucontext_t outside, inside;

SITE void leak_in_coroutine()
{
    for (;;) {
        kept = malloc(1000);
        swapcontext(&inside, &outside);
    }
}

SITE void run_coroutine()
{
    static char stack[1 << 15];
    getcontext(&inside);
    inside.uc_stack = {stack, 0, sizeof stack};
    makecontext(&inside, leak_in_coroutine, 0);
    for (int i = 0; i < 10; i++)
        REQUIRE(!swapcontext(&outside, &inside));
}

static void cancel_in_fopen()
{
    static bool unwound;
    unwound = false;
    pthread_t thread;
    void *result;
    auto open_file = [](void *) -> void * {
        struct Witness {
            ~Witness() { unwound = true; }
        } witness;
        pthread_cancel(pthread_self());
        return fopen("/dev/null", "r");
    };
    REQUIRE(!pthread_create(&thread, nullptr, open_file, nullptr) && !pthread_join(thread, &result));
    REQUIRE(result == PTHREAD_CANCELED && unwound);
}

// ---- Children ----

static void await(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

SITE void leak_in_fork()
{
    pid_t child = fork();
    if (!child) {
        for (int i = 0; i < 10; i++)
            kept = malloc(1000);
        _exit(!kept);
    }
    await(child);
}

SITE int leak_in_clone(void *waits)
{
    char byte;
    kept = malloc(1000);
    if (waits && (say("ok\n"), read(0, &byte, 1) != 1))
        _exit(1);
    execl("/bin/true", "true", nullptr);
    _exit(1);
}

// As HTCondor starts its children.
static void spawn(bool waits)
{
    alignas(16) static char stack[16384];
    await(clone(leak_in_clone, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, waits ? stack : nullptr));
}

// Says how many bytes of such a stack one call to malloc takes.
static void measure_stack()
{
    alignas(16) static char stack[16384];
    memset(stack, 0x5a, sizeof stack);
    auto allocate = [](void *) { return int(!(kept = malloc(1000))); };
    await(clone(allocate, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, nullptr));
    size_t untouched = 0;
    while (stack[untouched] == 0x5a)
        untouched++;
    dprintf(1, "%zu ", sizeof stack - untouched);
}

static void exec_self()
{
    execl("/proc/thread-self/exe", "moods", nullptr);
    REQUIRE(false);
}

// ---- Threads ----

static void *relay(void *)
{
    void *volatile block = malloc(64);
    free(block);
    usleep(500000 + gettid() % 500 * 1000);
    in_thread(relay);
    return nullptr;
}

static void *sleep_for_ever(void *)
{
    for (;;)
        pause();
}

static void *take_over(void *)
{
    serve_from_here();
    return nullptr;
}

// ---- Libraries ----

static void *(*plugin_allocate)(size_t);
static bool serves_in_constructor;

extern "C" void in_constructor()
{
    if (serves_in_constructor)
        serve_from_here();
}

static void *load(const char *path)
{
    void *library = dlopen(path, RTLD_LAZY);
    REQUIRE(library);
    plugin_allocate = (void *(*)(size_t))dlsym(library, "plugin_allocate");
    return library;
}

static void *reload_for_ever(void *path)
{
    for (;; usleep(100)) {
        void *library = load((const char *)path);
        free(plugin_allocate(100));
        usleep(2000);
        REQUIRE(!dlclose(library));
    }
}

// ---- Limits and sandboxes ----

static void install(sock_filter *steps, unsigned short count)
{
    sock_fprog program = {count, steps};
    REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

static void kill_on(unsigned number)
{
    sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    install(steps, 4);
}

// Kills on an mmap that asks for all of these protections.
static void kill_on_protection(unsigned bits)
{
    sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, bits),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    install(steps, 7);
}

// Both of the ways in which systemd enforces it. Older kernels lack the second.
static void deny_write_execute()
{
    kill_on_protection(PROT_WRITE | PROT_EXEC);
    kill_on(SYS_mprotect);
    prctl(65 /* PR_SET_MDWE */, 1, 0, 0, 0);
}

static void limit(decltype(RLIMIT_AS) resource, rlim_t most)
{
    rlimit both = {most, most};
    REQUIRE(!setrlimit(resource, &both));
}

static void use_up_address_space()
{
    limit(RLIMIT_AS, 1 << 28);
    while (mmap(nullptr, 1 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {
    }
}

// A system call from below the libraries, as from the program's own code, raises SIGSYS.
static void dispatch_system_calls()
{
    size_t libraries = (size_t)sbrk(0);
    REQUIRE(!prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, libraries, (1ul << 47) - libraries, 0));
}

// ---- Being in the middle of something ----

static void serve_in_handler()
{
    static char stack[1 << 15];
    stack_t alternate = {stack, 0, sizeof stack};
    struct sigaction action = {};
    action.sa_handler = [](int) { serve_from_here(); };
    action.sa_flags = SA_ONSTACK;
    REQUIRE(!sigaltstack(&alternate, nullptr) && !sigaction(SIGUSR1, &action, nullptr) && !raise(SIGUSR1));
}

// malloc_stats writes to stderr while it holds the heap's lock.
static void wait_inside_malloc()
{
    static bool waited;
    auto wait_once = [](void *, const char *, size_t size) -> ssize_t {
        if (!waited) {
            waited = true;
            serve_from_here();
        }
        return size;
    };
    stderr = fopencookie(nullptr, "w", {nullptr, wait_once, nullptr, nullptr});
    setbuf(stderr, nullptr);
    in_thread(sleep_for_ever); // a lone thread would skip the lock
    malloc_stats();
}

static void write_at_length()
{
    static char bytes[1 << 20];
    REQUIRE(write(2, bytes, sizeof bytes) == sizeof bytes);
}

// Allocates flat out until its code is as it was, or for `most` calls; says how many met a probe.
static void outrun_probes(const unsigned char *original, long most)
{
    long calls = 0;
    for (; calls < most && (memcmp((void *)malloc, original, 32) || memcmp((void *)free, original + 32, 32)); calls++)
        free(kept = malloc(64));
    dprintf(1, "%ld ", calls);
}

static unsigned char allocator_code[64];

static const struct {
    const char *name;
    void (*run)();
} commands[] = {
    {"leak", leak_plainly},
    {"nest", leak_nested},
    {"throw", throw_bad_alloc},
    {"longjmp", jump_out_of_new},
    {"coroutine", run_coroutine},
    {"cancel", cancel_in_fopen},
    {"fork", leak_in_fork},
    {"spawn", [] { spawn(false); }},
    {"spawn_slowly", [] { spawn(true); }},
    {"measure_stack", measure_stack},
    {"exec", exec_self},
    {"crowd", [] { for (int i = atoi(argument); i--;) in_thread(relay); }},
    {"second_thread", [] { in_thread(sleep_for_ever), in_thread(take_over), sleep_for_ever(nullptr); }},
    {"lose_main", [] { in_thread(take_over), syscall(SYS_exit, 0); }},
    {"load", [] { load(argument); }},
    {"load_slowly", [] { serves_in_constructor = true, load(argument); }},
    {"reload", [] { in_thread(reload_for_ever, strdup(argument)); }},
    {"plugin", [] { kept = plugin_allocate(1000); }},
    {"seteuid", [] { REQUIRE(!seteuid(atoi(argument))); }},
    {"jail", [] { REQUIRE(!chroot(argument) && !setgid(65534) && !setuid(65534)); }},
    {"no_descriptors", [] { limit(RLIMIT_NOFILE, 3); }},
    {"no_address_space", use_up_address_space},
    {"kill_on", [] { kill_on(atoi(argument)); }},
    {"kill_on_executable", [] { kill_on_protection(PROT_EXEC); }},
    {"deny_write_execute", deny_write_execute},
    {"strict", [] { REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)); }},
    {"dispatch", dispatch_system_calls},
    {"handler", serve_in_handler},
    {"inside_malloc", wait_inside_malloc},
    {"long_write", write_at_length},
    {"outrun", [] { outrun_probes(allocator_code, atol(argument)); }},
    {"churn", [] { for (long i = atol(argument); i--;) free(kept = malloc(64)); }},
    {"churn_for_ever", [] { in_thread([](void *) -> void * { for (;;) free(kept = malloc(64)); }); }},
};

// Until the line "return".
static void serve()
{
    for (;;) {
        size_t length = 0;
        do
            if (read(0, line + length, 1) != 1)
                _exit(0);
        while (line[length] != '\n' && ++length < sizeof line - 1);
        line[length] = 0;
        char *rest = line;
        strsep(&rest, " ");
        argument = rest;
        if (!strcmp(line, "return"))
            return;
        bool known = false;
        for (auto &command : commands)
            if (!known && (known = !strcmp(line, command.name)))
                command.run();
        REQUIRE(known);
        say("ok\n");
    }
}

int main()
{
    memcpy(allocator_code, (void *)malloc, 32);
    memcpy(allocator_code + 32, (void *)free, 32);
    say("ready\n");
    serve();
}
