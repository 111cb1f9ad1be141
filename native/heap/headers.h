// Tells an object that holds a list or a tree from the structure's first node.
//
// Links are learnt by size, and an object may have the size of some node, and a member where that has a link. If it
// were taken for a node, its other members would pass for parts of an element, and lose their names.
#pragma once

#include "search.h"

// Whether the holder is a single object that is no node, whatever its links suggest.
bool headers_is_no_node(struct owners *owners, const struct holder *holder);
