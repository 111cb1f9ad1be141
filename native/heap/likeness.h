// Finds the blocks that are just like lost ones, before the search has said what is lost.
//
// The search must be wary of the pointers to such blocks, since believing a stale one hides a loss. It cannot be
// wary of all, or else many real pointers would count for too little to say who owns what. Blocks that no other
// block points to give a leak away early. So where a kind has several of those that begin alike, all its blocks
// that begin so are set apart as the kind's *twin*, and the fields that lead to them are judged on their own.
#pragma once

#include "kinds.h"

enum {
    FEWEST_LOST = 3,     // for a kind to count as leaking: one-offs are everywhere
    HELD_PER_LOST = 256, // if even more of a kind are held, a block of it is far more likely one of those
};

void likeness_find_twins(struct kinds *kinds, struct picture *picture);
