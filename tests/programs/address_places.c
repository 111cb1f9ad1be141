/* For each stride given: how many of so many evenly spaced blocks find their line of the gate's set full,
 * how many have another's place, and how many cache lines of the filter they touch. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "address_set.h"

int main(int count, char **arguments)
{
    static u32 set[SET_LINES][SET_WAYS], filled[SET_LINES];
    static bool touched[(1 << FILTER_BITS) / 512];
    for (int i = 2; i < count; i++) {
        int dropped = 0, confused = 0, cache_lines = 0;
        memset(filled, 0, sizeof filled);
        memset(touched, 0, sizeof touched);
        for (u64 block = 0; block < strtoull(arguments[1], NULL, 10); block++) {
            u64 address = 0x555555554010 + block * strtoull(arguments[i], NULL, 10);
            struct place place = place_of(address);
            u32 line = line_of(place);
            confused += bit_at(place) != bit_of(hash_of(address));
            for (u32 way = 0; way < filled[line]; way++)
                confused += set[line][way] == place.tag;
            if (filled[line] == SET_WAYS)
                dropped++;
            else
                set[line][filled[line]++] = place.tag;
            cache_lines += !touched[bit_at(place) / 512];
            touched[bit_at(place) / 512] = true;
        }
        printf("%d %d %d\n", dropped, confused, cache_lines);
    }
}
