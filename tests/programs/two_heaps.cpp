// A pool of as many names as its argument says, beside two containers that never change. With -DNEXT it is a
// later version, in which every one of them has moved.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <string>
#include <unordered_set>

struct Job {
    virtual ~Job() = default;
    char ad[300];
};

struct User {
    virtual ~User() = default;
    char name[100];
};

struct State {
#ifdef NEXT
    long added[6] = {1};
#endif
    std::map<int, Job *> jobs;
    std::list<User *> users;
};

State state;
std::unordered_set<std::string> pool;

int main(int, char **arguments)
{
    for (int number = 0; number < 1000; number++) {
        state.jobs[number] = new Job;
        state.users.push_back(new User);
    }
    for (int number = atoi(arguments[1]); number > 0; number--)
        pool.insert(std::string(200, 'x') + std::to_string(number));
    puts("ready");
    fflush(stdout);
    return getchar() == EOF ? 0 : 1;
}
