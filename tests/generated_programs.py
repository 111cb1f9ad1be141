"""Writes C++ programs with random containers and hand-written structures, one of which is to grow.

`PROGRAM NAME` fills every structure. For each line of input it then adds 200 elements to the one with that
name, and replaces 200 in each of the others.
"""

import random

PRELUDE = """
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "scan.h"

static uint64_t state = 1;
static long scrambled(long id) { return id * 2654435761 % 1000003; }

template <int N> struct Plain { long numbers[N] = {}; };
template <int N> struct Text { std::string text = std::string(20 + draw(&state, 30 * N), 'x'); };
template <int N> struct Virtual {
    virtual ~Virtual() {}
    std::vector<long> numbers = std::vector<long>(N);
};
template <class T> struct Boxed { std::unique_ptr<T> boxed = std::make_unique<T>(); };

// Each can add an element by its id, and drop the oldest.
template <class T> struct Map : std::map<long, T> {
    void add(long id) { (*this)[scrambled(id)]; }
    void drop(long id) { this->erase(scrambled(id)); }
};
template <class T> struct Hash : std::unordered_map<long, T> {
    void add(long id) { (*this)[scrambled(id)]; }
    void drop(long id) { this->erase(scrambled(id)); }
};
template <class Base> struct Sequence : Base {
    void add(long) { this->emplace_back(); }
    void drop(long) { this->erase(this->begin()); }
};
template <class T> using Vector = Sequence<std::vector<T>>;
template <class T> using Deque = Sequence<std::deque<T>>;
template <class T> using List = Sequence<std::list<T>>;
template <class T> struct Queue {
    struct Node { T value; Node *next = nullptr; } *tail = nullptr, *head = nullptr;
    void add(long) { tail = (tail ? tail->next : head) = new Node; }
    void drop(long) { Node *old = head; head = old->next; delete old; }
};
template <class T> struct Ring {
    struct Links { Links *next = this, *previous = this; } ring;
    struct Node { T value; Links links; };
    void add(long)
    {
        Links *links = &(new Node)->links;
        *links = {&ring, ring.previous};
        ring.previous = ring.previous->next = links;
    }
    void drop(long)
    {
        Links *old = ring.next;
        (ring.next = old->next)->previous = &ring;
        delete (Node *)((char *)old - (sizeof(Node) - sizeof(Links)));
    }
};
template <class T> struct Chains {
    struct Node { long key; Node *next; T value; } **buckets = new Node *[251]();
    void add(long id) { buckets[id % 251] = new Node{id, buckets[id % 251], {}}; }
    void drop(long id)
    {
        Node **at = &buckets[id % 251];
        while ((*at)->key != id)
            at = &(*at)->next;
        Node *old = *at;
        *at = old->next;
        delete old;
    }
};
template <class T> struct Tree {
    struct Node { Node *sides[2]; long key; T value; } *top = nullptr;
    Node **find(long key)
    {
        Node **at = &top;
        while (*at && (*at)->key != key)
            at = &(*at)->sides[key > (*at)->key];
        return at;
    }
    void add(long id) { *find(scrambled(id)) = new Node{{}, scrambled(id), {}}; }
    void drop(long id)
    {
        Node **at = find(scrambled(id)), *old = *at;
        *at = old->sides[0];
        if (old->sides[1])
            *find(old->sides[1]->key) = old->sides[1];
        delete old;
    }
};

struct Ids { long oldest = 0, next = 0; };

template <class Structure> static void step(Structure &structure, Ids &ids, long first_size, bool grows)
{
    bool is_first = !ids.next;
    for (long i = 0; i < (is_first ? first_size : 200); i++) {
        structure.add(ids.next++);
        if (!is_first && !grows)
            structure.drop(ids.oldest++);
    }
}
"""
STRUCTURES = ["Map", "Hash", "Vector", "Deque", "List", "Queue", "Ring", "Chains", "Tree"]


def generate(seed, count=8):
    """The source, and the names of its structures."""
    chance = random.Random(seed)
    names = [f"structure_{index}" for index in range(count)]
    variables, members, steps = [], [], []
    for index, (name, structure) in enumerate(zip(names, chance.sample(STRUCTURES * 2, count))):
        element = f"{chance.choice(['Plain', 'Text', 'Virtual'])}<{chance.randrange(1, 12)}>"
        kind = f"{structure}<{chance.choice([element, f'Boxed<{element}>'])}>"
        declaration, where, reference = chance.choice(
            [
                (f"{kind} {name};", variables, name),
                (f"auto *{name} = new {kind};", variables, f"*{name}"),
                (f"{kind} {name};", members, f"daemon_state->{name}"),
            ]
        )
        where.append(declaration)
        steps.append(
            f'step({reference}, ids[{index}], {chance.randrange(500, 4000)}, !strcmp(argv[1], "{name}"));'
        )
    lines = [
        *variables,
        f"struct State {{ long number = 1; {' '.join(members)} }} *daemon_state = new State;",
        f"int main(int, char **argv) {{ static Ids ids[{count}];",
        'for (const char *answer = "ready";; answer = "done") {',
        *steps,
        'say("%s", answer); hear(); } }',
    ]
    return PRELUDE + "\n".join(lines), names
