/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Walks the Python frames of the current thread, by the offsets in settings.python.
 * Only this thread changes its frames, and it is in the probe; so it need not hold the GIL. */
#pragma once

#include "unwind.h"

/* The search for a thread's state is a loop of loops, which the verifier finds cheaper. It covers 4,096 threads. */
#define THREADS_AT_A_TIME 64
#define MOST_THREAD_BATCHES 64
#define DIGESTED_BYTES 128 /* of each text; with its length, that tells code objects apart */
#define SHORT_TEXT 128     /* most names and paths */
#define MIDDLING_TEXT 2048 /* most line tables */
#define NO_MORE_STATES 1   /* in place of a frame's address */
/* The same in every version. */
enum { OBJECT_TYPE = 8, OBJECT_LENGTH = 16, BYTES_TEXT = 32 };
enum { STRING_COMPACT = 1 << 5, STRING_ASCII = 1 << 6 };
#define STRING_WIDTH(state) ((state) >> 2 & 7)
enum { OWNED_BY_INTERPRETER = 3, REFERENCE_TAGS = 3 };

/* Only a hint: the state is checked at each use. */
MAP(thread_states, MAP_LRU_HASH, u32, u64, 4096, 0);
MAP(sent_codes, MAP_LRU_HASH, u64, u8, 16384, 0);
RING(new_codes, 2 << 20);

struct search {
    u64 interpreter;
    u64 state;
};

/* The state's innermost frame, if it belongs to the thread with this id in the target's namespace. */
INLINE u64 frame_of(const struct python *python, u64 state, u32 own_id)
{
    if ((u32)user_word(user_word(state + python->pthread) + python->thread_id) != own_id)
        return 0;
    u64 frame = user_word(state + python->frame);
    return python->current_frame == NO_OFFSET ? frame : user_word(frame + python->current_frame);
}

/* Looks at one more thread state. Gives its frame if it is the one, and NO_MORE_STATES after the last. */
SEPARATE u64 search_next_state(u32 slot, u32 own_id)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!now || !walk)
        return NO_MORE_STATES;
    const struct python *python = &now->python;
    struct search *search = (struct search *)walk->scratch;
    if (search->state) {
        search->state = user_word(search->state + python->next_thread);
    } else if (search->interpreter) {
        search->state = user_word(search->interpreter + python->first_thread);
        search->interpreter = user_word(search->interpreter + python->next_interpreter);
    } else {
        return NO_MORE_STATES;
    }
    u64 frame = search->state ? frame_of(python, search->state, own_id) : 0;
    if (frame)
        map_update(&thread_states, &own_id, &search->state, INSERT_OR_REPLACE);
    return frame;
}

SEPARATE u64 search_states(u32 slot, u32 own_id)
{
    u64 frame = 0;
#pragma nounroll
    for (int i = 0; i < THREADS_AT_A_TIME && !frame; i++)
        frame = search_next_state(slot, own_id);
    return frame;
}

/* 0 if the thread runs no Python code. The state that the thread had last time is tried first, and then all the states
 * of all interpreters. */
SEPARATE u64 innermost_python_frame(u32 slot)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    u32 ids[2];
    if (!now || !walk || ids_in_namespace(now->namespace_device, now->namespace_inode, ids, sizeof ids))
        return 0;
    const struct python *python = &now->python;
    u64 *hint = map_lookup(&thread_states, &ids[0]), frame = hint ? frame_of(python, *hint, ids[0]) : 0;
    if (frame && user_word((user_word(frame + python->code) & ~(u64)REFERENCE_TAGS) + OBJECT_TYPE) == python->code_type)
        return frame;
    frame = 0;
    *(struct search *)walk->scratch = (struct search){user_word(python->runtime + python->first_interpreter), 0};
#pragma nounroll
    for (int i = 0; i < MOST_THREAD_BATCHES && !frame; i++)
        frame = search_states(slot, ids[0]);
    return frame == NO_MORE_STATES ? 0 : frame;
}

struct text {
    u64 address;
    u32 size;
    u32 width;
};

/* The contents of a str, or of the bytes that hold a line table. The width is 0 if they cannot be had. */
INLINE struct text text_of(const struct python *python, u64 object, enum code_part part)
{
    u64 head[3]; /* length, hash, and for a str its state */
    if (read_user(head, sizeof head, object + OBJECT_LENGTH))
        return (struct text){0};
    if (part == CODE_LINES)
        return (struct text){object + BYTES_TEXT, head[0], 1};
    u32 state = head[2], width = state & STRING_COMPACT ? STRING_WIDTH(state) : 0;
    return (struct text){object + (state & STRING_ASCII ? python->ascii_text : python->wide_text), head[0] * width, width};
}

/* A freed code object's address is soon another's, so code is known by its contents: by how each text ends. */
SEPARATE u64 digest_text(u64 digest, u64 object, u32 part, u32 slot)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!now || !walk)
        return 0;
    struct text text = text_of(&now->python, object, part);
    u64 size = text.size < DIGESTED_BYTES ? text.size : DIGESTED_BYTES, *words = (u64 *)walk->scratch;
    __builtin_memset(words, 0, DIGESTED_BYTES);
    OPAQUE(size);
    if (size <= DIGESTED_BYTES)
        read_user(words, size, text.address + text.size - size);
    digest = mix(digest, text.size);
    for (u32 i = 0; i < DIGESTED_BYTES / 8 && 8 * i < size; i++)
        digest = mix(digest, words[i]);
    return digest;
}

INLINE int send_within(u64 room, const struct code_record *head, u64 address)
{
    u64 size = head->size;
    struct code_record *record = ring_reserve(&new_codes, sizeof *record + room, 0);
    if (!record)
        return 0;
    *record = *head;
    OPAQUE(size);
    if (size > room || read_user(record + 1, size, address))
        ring_discard(record, NO_WAKEUP); /* it stays unknown */
    else
        ring_submit(record, NO_WAKEUP);
    return 1;
}

/* 0 if the ring is full. The verifier wants to know the size of a record, so there are three. */
SEPARATE int send_text(u64 code, u64 object, u32 part, u32 first_line, u32 process)
{
    struct settings *now = element(&settings, process);
    if (!now)
        return 0;
    struct text text = text_of(&now->python, object, part);
    struct code_record head = {code, first_line, text.size, part, text.width};
    if (text.size <= SHORT_TEXT)
        return send_within(SHORT_TEXT, &head, text.address);
    if (text.size <= MIDDLING_TEXT)
        return send_within(MIDDLING_TEXT, &head, text.address);
    return send_within(LONGEST_PYTHON_TEXT, &head, text.address);
}

#define FIELD(type, name) (*(type *)(walk->scratch + python->name))

/* Takes a code object in hand. 0 if it is none, or if the frame is still being set up, as traceback has it. */
SEPARATE int take_code(u32 slot, u64 object, s32 instruction)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!now || !walk)
        return 0;
    const struct python *python = &now->python;
    if (read_user(walk->scratch, python->bytecode, object) || *(u64 *)(walk->scratch + OBJECT_TYPE) != python->code_type)
        return 0;
    if (python->first_traceable != NO_OFFSET && instruction < 2 * FIELD(s32, first_traceable))
        return 0;
    walk->texts[CODE_NAME] = FIELD(u64, name);
    walk->texts[CODE_FILE] = FIELD(u64, file);
    walk->texts[CODE_LINES] = FIELD(u64, lines);
    walk->first_line = FIELD(u32, first_line);
    return 1;
}

INLINE u64 digest_code(const struct walk *walk, u32 slot)
{
    u64 code = digest_text(walk->first_line, walk->texts[CODE_NAME], CODE_NAME, slot);
    code = digest_text(code, walk->texts[CODE_FILE], CODE_FILE, slot);
    return digest_text(code, walk->texts[CODE_LINES], CODE_LINES, slot) | 1;
}

INLINE int send_part(const struct walk *walk, u64 code, enum code_part part)
{
    return send_text(code, walk->texts[part], part, walk->first_line, walk->process);
}

INLINE void send_code(const struct walk *walk, u64 code)
{
    u8 sent = 1;
    if (!map_lookup(&sent_codes, &code) && send_part(walk, code, CODE_NAME) && send_part(walk, code, CODE_FILE) &&
        send_part(walk, code, CODE_LINES))
        map_update(&sent_codes, &code, &sent, INSERT_OR_REPLACE);
}

/* Takes in one frame: into the record when sending, else into the digest. */
SEPARATE int step_python(u32 slot, int sending)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!now || !walk)
        return STACK_UNREADABLE;
    const struct python *python = &now->python;
    u64 last_field = python->version <= 10 ? python->instruction + 3 : python->entry;
    if (read_user(walk->scratch, last_field + 1, walk->python_frame))
        return STACK_UNREADABLE;
    u64 object = FIELD(u64, code) & ~(u64)REFERENCE_TAGS;
    struct python_frame frame = {.is_entry = 1};
    walk->python_frame = FIELD(u64, caller);
    if (python->version <= 10) {
        frame.instruction = FIELD(s32, instruction) << (python->version == 10);
    } else {
        frame.instruction = FIELD(u64, instruction) - object - python->bytecode;
        frame.is_entry = FIELD(u8, entry) >= (python->version == 11 ? 1 : OWNED_BY_INTERPRETER);
    }
    if (python->version >= 12 && frame.is_entry) /* a stand-in for the native caller */
        frame.instruction = 0;
    else if (take_code(slot, object, frame.instruction))
        frame.code = digest_code(walk, slot);
    if (sending && frame.code)
        send_code(walk, frame.code);

    struct stack_record *record = &walk->record;
    u64 depth = record->depth;
    OPAQUE(depth);
    if (!sending) {
        walk->digest = mix(mix(walk->digest, frame.code), (u64)frame.instruction << 1 | frame.is_entry);
    } else if (depth <= MAX_FRAMES - 2) {
        *(struct python_frame *)&record->frames[depth] = frame;
        record->depth = depth + 2;
    }
    return walk->python_frame ? STACK_OPEN : STACK_COMPLETE;
}

SEPARATE int walk_python(u32 slot, u64 frame, int sending)
{
    struct walk *walk = element(&walks, slot);
    if (!walk)
        return STACK_UNREADABLE;
    walk->python_frame = frame;
    int end = STACK_OPEN;
#pragma nounroll
    for (int i = 0; i < MAX_PYTHON_FRAMES && end == STACK_OPEN; i++)
        end = step_python(slot, sending);
    return end == STACK_OPEN ? STACK_TOO_DEEP : end;
}
