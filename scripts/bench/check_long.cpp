// A long, clean test that allocates as the schedd does: strings and map nodes, some twenty frames deep.
// check_long RECORDS PASSES. Each record takes four mallocs, and its text is hashed PASSES times.
#include <cstdlib>
#include <map>
#include <string>

constexpr int DEPTH = 16, TABLE_SIZE = 20000;

static std::map<std::string, std::string> table;
volatile size_t checksum;

__attribute__((noipa)) static void store(long number, int passes)
{
    std::string key = "attribute-of-a-job-" + std::to_string(number * 7919 % TABLE_SIZE);
    std::string value(40 + number % 80, 'v');
    for (int pass = 0; pass < passes; pass++)
        for (char letter : value)
            checksum = checksum * 31 + letter;
    table.erase(key);
    table.emplace(key, std::move(value));
}

__attribute__((noipa)) static void dispatch(int depth, long number, int passes)
{
    depth ? dispatch(depth - 1, number, passes) : store(number, passes);
    checksum = checksum + 1; // so that the call is no jump
}

int main(int count, char **arguments)
{
    if (count != 3)
        return 2;
    for (long number = 0; number < atol(arguments[1]); number++)
        dispatch(DEPTH, number, atoi(arguments[2]));
}
