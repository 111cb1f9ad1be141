// As short_test.c, for what only C++ does.
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

struct Node {
    virtual ~Node() = default;
    std::shared_ptr<Node> next;
    std::string label = std::string(100, 'x');
};

static std::map<int, std::string> table;
Node *volatile kept;

__attribute__((noipa)) static void fail() { throw std::runtime_error("no"); }

__attribute__((noipa)) static void make_a_cycle()
{
    auto node = std::make_shared<Node>();
    node->next = node;
}

__attribute__((noipa)) static void build_and_fail(bool is_careful)
{
    std::unique_ptr<Node> owner(is_careful ? new Node : nullptr);
    Node *volatile bare = is_careful ? nullptr : new Node;
    fail();
    delete bare;
}

int main(int count, char **arguments)
{
    std::string mode = count > 1 ? arguments[1] : "";
    for (int i = 0; i < 100; i++)
        table[i] = std::string(50, 'y');
    if (mode == "singleton")
        kept = new Node;
    if (mode == "array")
        kept = new Node[3], kept = nullptr;
    if (mode == "cycle")
        make_a_cycle();
    try {
        if (mode == "careful" || mode == "careless")
            build_and_fail(mode == "careful");
        if (mode == "too_large")
            kept = reinterpret_cast<Node *>(new char[size_t(count) << 58]);
    } catch (const std::exception &) {
    }
}
