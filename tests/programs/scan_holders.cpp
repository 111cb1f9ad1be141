// Holds blocks in containers of every kind, at every depth, with known numbers of elements. Each line of input
// adds 1,000 elements to `server->cache.entries`.
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "scan.h"

struct Job {
    virtual ~Job() {}
    const std::string *environment = nullptr; // belongs to the pool
    std::map<std::string, std::string> attributes;
};

struct Link {
    Link *next, *previous;
    long value[5];
};

struct Branch {
    long key;
    Branch *left, *right;
    char *text;
    long padding[7];
};

struct Cache {
    long hits = 1;
    std::unordered_map<long, std::string> entries;
};

struct Service {
    virtual ~Service() {}
    long id = 1;
    std::list<std::string> log;
};

struct Server : Service {
    Cache cache;
    std::unique_ptr<std::vector<long>> samples;
};

struct Session {
    virtual ~Session() {}
    std::vector<std::string> history;
};

Link *cursor; // comes before the list's own head, and leads into its middle
std::map<long, std::unique_ptr<Job>>::iterator current_job;
std::unordered_map<std::string, int> pool;
std::map<long, std::unique_ptr<Job>> job_queue;
std::deque<std::string> recent;
std::vector<std::shared_ptr<Job>> shared_jobs;
std::string transcript;
std::map<int, Session *> sessions;
Service *server;
Link *first_link, *buckets[512];
Branch *root;
thread_local std::set<long> seen;

static std::string text(long id) { return std::to_string(id) + std::string(60, 'x'); }

static void insert(Branch **at, long key)
{
    while (*at)
        at = key < (*at)->key ? &(*at)->left : &(*at)->right;
    *at = new Branch{key, nullptr, nullptr, strdup(text(key).c_str()), {}};
}

__attribute__((noipa)) static void fill(std::map<long, long> &local)
{
    uint64_t state = 1;
    Server *mine = new Server;
    server = mine;
    mine->samples = std::make_unique<std::vector<long>>(30000);
    for (long id = 0; id < 3000; id++) {
        auto job = std::make_unique<Job>();
        job->environment = &pool.emplace(text(id), 0).first->first;
        job->attributes = {{"owner", text(id)}, {"command", text(id)}};
        if (id >= 1000)
            job_queue[id] = std::move(job);
        if (id < 700)
            recent.push_back(text(id));
        if (id < 600)
            shared_jobs.push_back(std::make_shared<Job>());
        if (id < 500)
            mine->log.push_back(text(id));
        if (id < 900)
            first_link = new Link{first_link, nullptr, {}}, cursor = id == 450 ? first_link : cursor;
        if (id < 1500) {
            Link **bucket = &buckets[draw(&state, 512)];
            *bucket = new Link{*bucket, nullptr, {}};
        }
        if (id < 800)
            insert(&root, draw(&state, 1 << 30));
        if (id < 1100)
            seen.insert(id), local[id] = id;
        Session *&session = sessions[id % 3];
        (session = session ?: new Session)->history.push_back(text(id));
        transcript += "0123456789";
    }
    current_job = job_queue.find(1234);
}

__attribute__((noipa)) static void add_entries()
{
    auto &entries = static_cast<Server *>(server)->cache.entries;
    for (int i = 0; i < 1000; i++)
        entries.emplace(entries.size(), text(i));
}

int main()
{
    std::map<long, long> local;
    fill(local);
    for (const char *answer = "ready";; answer = "done") {
        add_entries();
        scrub();
        say("%s", answer);
        hear();
    }
}
