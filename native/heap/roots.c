#include "roots.h"

#include <string.h>

void roots_read(struct picture *picture, const struct roots *roots)
{
    struct memory *memory = picture->memory;
    for (const struct root *root = roots->ranges; root < roots->ranges + roots->range_count; root++) {
        memory->read_ahead = root->end;
        for (uint64_t at = root->start; (at = memory_skip(memory, at, root->end, pages_of(root))) < root->end;
             at = at / PAGE * PAGE + PAGE)
            pointers_read(&picture->pointers, at);
    }
    memory->read_ahead = 0;
}

// A compiler writes a pointer into an instruction as eight bytes or, if it is low enough, as four.
void roots_visit_code(struct picture *picture, const struct root *root, void (*visit)(void *context, uint64_t pointer),
                      void *context)
{
    struct memory *memory = picture->memory;
    struct blocks *blocks = &picture->blocks;
    uint64_t window = 0; // the last eight bytes, also across the end of a page
    for (uint64_t at = root->start; (at = memory_skip(memory, at, root->end, pages_of(root))) < root->end;
         at = at / PAGE * PAGE + PAGE) {
        uint8_t bytes[PAGE];
        memory->read_ahead = root->end;
        const uint64_t *words = memory_words(memory, at / PAGE * PAGE);
        if (!words)
            continue;
        memcpy(bytes, words, PAGE); // the visitor may read
        memory->read_ahead = 0;
        for (uint64_t i = 0; i < PAGE; i++) {
            window = window >> 8 | (uint64_t)bytes[i] << 56;
            if (blocks_area_at(blocks, window))
                visit(context, window);
            // Four bytes of code often look like a low address, so only an aligned one is taken for a pointer.
            if (window >> 32 >= blocks->low && (window >> 32) % 8 == 0 && blocks_area_at(blocks, window >> 32))
                visit(context, window >> 32);
        }
    }
    memory->read_ahead = 0;
}

struct code_offer {
    struct owners *owners;
    uint64_t root;
};

static void offer_from_code(void *context, uint64_t pointer)
{
    struct code_offer *offer = context;
    owners_offer_word(offer->owners, pointer, offer->root);
}

static void offer_range(struct owners *owners, const struct root *root, bool anchors_only)
{
    struct naming naming = {.as_one = root->flags & ROOT_AS_ONE ? root->start : 0,
                            .is_stack = root->flags & ROOT_STACK,
                            .anchors_only = anchors_only};
    struct edges edges;
    if (!naming.is_stack) {
        for (edges_of_range(&edges, root->start, root->end); edges_next(&edges, owners->picture);)
            owners_offer_root(owners, &edges, &naming);
        return;
    }
    for (uint64_t end = root->end, start; end > root->start; end = start) { // outer frames first
        start = MAX(root->start, (end - 1) / PAGE * PAGE);
        for (edges_of_range(&edges, start, end); edges_next(&edges, owners->picture);)
            owners_offer_root(owners, &edges, &naming);
    }
}

void roots_claim_anchored(struct owners *owners, const struct roots *roots)
{
    for (uint64_t i = 0; i < roots->range_count; i++)
        offer_range(owners, &roots->ranges[i], true);
    owners_spread_links(owners);
}

void roots_search(struct owners *owners, const struct roots *roots)
{
    for (enum grade grade = GRADE_OWNING; grade <= GRADE_REFERRING; grade++) {
        owners_allow(owners, grade);
        for (const struct root *root = roots->ranges; root < roots->ranges + roots->range_count; root++) {
            if (root->flags & ROOT_CODE && grade == GRADE_REFERRING)
                roots_visit_code(owners->picture, root, offer_from_code, &(struct code_offer){owners, root->start});
            if (!(root->flags & (ROOT_DEAD | ROOT_UNPLACED)))
                offer_range(owners, root, false);
        }
        for (uint64_t i = 0; i < roots->word_count; i++)
            owners_offer_word(owners, roots->words[i].pointer, roots->words[i].root);
        owners_spread(owners);
    }
}
