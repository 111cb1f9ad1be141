// Stands still in a state that a scan of a running program can see: a block has just passed from a tree to a hash
// table, and the tree was read before that, the buckets after. The nodes of both have one size.
#include <array>
#include <map>
#include <unordered_map>

#include "scan.h"

std::map<long, long> tree;
std::unordered_map<long, std::array<long, 4>> table;

__attribute__((noipa)) static void fill()
{
    table.reserve(10000);
    for (long id = 0; id < 5000; id++)
        tree[id] = table[id][0] = id;
    void **buckets = *(void ***)&table;
    buckets[table.bucket_count() - 1] = tree.find(2500)._M_node;
}

int main()
{
    fill();
    scrub();
    say("ready");
    hear();
}
