// Loses 100 kB a second through new[], beside churn of the same size. With an argument it keeps them in a list.
#include <cstdio>
#include <cstring>

#include "pace.h"

enum { SIZE = 1000, CHURN = 20 };

struct Note {
    Note *next;
};
Note *notes;

static char *used(char *block)
{
    asm volatile("" : : "r"(memset(block, 1, SIZE)) : "memory");
    return block;
}

__attribute__((noipa)) static void churn() { delete[] used(new char[SIZE]); }
__attribute__((noipa)) static char *make_note() { return used(new char[SIZE]); }

int main(int argc, char **)
{
    puts("ready");
    fflush(stdout);
    for (;; next_beat(10000)) {
        Note *note = reinterpret_cast<Note *>(make_note());
        if (argc > 1)
            note->next = notes, notes = note;
        for (int i = 0; i < CHURN; i++)
            churn();
    }
}
