/* Compiles .eh_frame into the recorder's rows. What a row cannot express becomes RULE_NONE, where a
 * stack is cut rather than guessed. Time is linear in the section's size, whatever it holds.
 *
 * The section has an entry for each function, which points back to a shared head, its CIE. Both hold a small program.
 * Its instructions either change how the caller's registers are found, or move on in the function's code. The program
 * is run here, following only the CFA, rbp and the return address, and each move gives one row. */
#include <string.h>

#include "reader.h"

enum { RBP = 6, RSP = 7, RETURN_ADDRESS = 16 }; /* x86-64's DWARF numbers */
enum { OP_DEREF = 0x06, OP_BREG_RBP = 0x76 };

/* DWARF's call frame instructions, DW_CFA_*. The CFA is the stack pointer as it was before the call. */
enum {
    CFA_NOP = 0x00, CFA_ADVANCE_LOC1 = 0x02, CFA_ADVANCE_LOC2 = 0x03, CFA_ADVANCE_LOC4 = 0x04,
    CFA_OFFSET_EXTENDED = 0x05, CFA_RESTORE_EXTENDED = 0x06, CFA_UNDEFINED = 0x07, CFA_SAME_VALUE = 0x08,
    CFA_REGISTER = 0x09, CFA_REMEMBER_STATE = 0x0a, CFA_RESTORE_STATE = 0x0b, CFA_DEF_CFA = 0x0c,
    CFA_DEF_CFA_REGISTER = 0x0d, CFA_DEF_CFA_OFFSET = 0x0e, CFA_DEF_CFA_EXPRESSION = 0x0f, CFA_EXPRESSION = 0x10,
    CFA_OFFSET_EXTENDED_SF = 0x11, CFA_DEF_CFA_SF = 0x12, CFA_DEF_CFA_OFFSET_SF = 0x13, CFA_VAL_OFFSET = 0x14,
    CFA_VAL_OFFSET_SF = 0x15, CFA_VAL_EXPRESSION = 0x16, CFA_GNU_ARGS_SIZE = 0x2e,
    /* These have an operand in their low six bits. */
    CFA_ADVANCE_LOC = 0x40, CFA_OFFSET = 0x80, CFA_RESTORE = 0xc0,
};

#define LONGEST_CIE 256 /* real ones have tens of bytes; one is read for each function, so this bounds the time */
#define DEEPEST_STATE 8 /* of remembered states; compilers restore one before they remember the next */

enum how { SAME, AT_OFFSET, UNDEFINED, AT_RBP, ELSEWHERE };

struct saved {
    enum how how;
    s64 offset;
};

struct state {
    enum rule rule;
    s64 cfa_offset;
    struct saved bp, return_address;
};

struct cie {
    u64 code_factor, data_factor;
    u8 encoding;
    bool augmented, signal_frame;
    struct state initial;
};

struct output {
    struct row *rows;
    u64 count, capacity;
};

/* A recipe has 21 signed bits for the CFA's offset in words, and takes the return address from just below it. */
static u32 recipe_of(const struct cie *cie, const struct state *state)
{
    s64 words = state->cfa_offset / 8, bp = state->bp.offset;
    if (cie->signal_frame)
        return RULE_SIGNAL;
    if (state->return_address.how == UNDEFINED)
        return RULE_END;
    if (state->return_address.how != AT_OFFSET || state->return_address.offset != -8 || state->cfa_offset % 8 ||
        words >= 1 << 20 || words < -(1 << 20))
        return RULE_NONE;
    u32 slot = BP_LOST;
    if (state->rule == RULE_REALIGNED ? state->bp.how == AT_RBP : state->bp.how == SAME)
        slot = BP_UNCHANGED;
    else if (state->rule != RULE_REALIGNED && state->bp.how == AT_OFFSET && bp < 0 && bp > -8 * BP_LOST && bp % 8 == 0)
        slot = -bp / 8;
    return RECIPE(state->rule, slot, words);
}

/* Counts on when full, so that the caller can come back with enough room. */
static void emit(struct output *output, u64 address, u32 recipe)
{
    if (output->count < output->capacity)
        output->rows[output->count] = (struct row){address, recipe};
    output->count++;
}

static void define_cfa_by_expression(struct state *state, struct reader expression)
{
    /* rsp + 8 + ((rip & 15) >= 11) * 8 */
    static const u8 plt[] = {0x77, 0x08, 0x80, 0x00, 0x3f, 0x1a, 0x3b, 0x2a, 0x33, 0x24, 0x22};
    state->rule = RULE_NONE;
    state->cfa_offset = 0;
    if (expression.end - expression.at == sizeof plt && !memcmp(expression.section + expression.at, plt, sizeof plt)) {
        state->rule = RULE_PLT;
    } else if (read_fixed(&expression, 1) == OP_BREG_RBP) {
        state->cfa_offset = read_signed(&expression);
        if (read_fixed(&expression, 1) == OP_DEREF && expression.at == expression.end)
            state->rule = RULE_REALIGNED;
    }
}

static enum how how_by_expression(struct reader expression)
{
    return read_fixed(&expression, 2) == OP_BREG_RBP && expression.at == expression.end ? AT_RBP : ELSEWHERE;
}

static void set(struct state *state, u64 column, enum how how, s64 offset)
{
    if (column == RBP)
        state->bp = (struct saved){how, offset};
    else if (column == RETURN_ADDRESS)
        state->return_address = (struct saved){how, offset};
}

static void restore(struct state *state, const struct cie *cie, u64 column)
{
    struct saved initial = column == RBP ? cie->initial.bp : cie->initial.return_address;
    set(state, column, initial.how, initial.offset);
}

static enum rule rule_by_register(u64 column) { return column == RSP ? RULE_SP : column == RBP ? RULE_BP : RULE_NONE; }

/* Runs instructions up to one that moves on in the code. Gives how far, or 0 at their end. */
static u64 run(struct reader *code, const struct cie *cie, struct state *state, struct state *stack, int *depth)
{
    while (has_more(code)) {
        u8 operation = read_fixed(code, 1), low = operation & 0x3f;
        u64 advance = 0, column;
        switch (operation >> 6 ? operation & 0xc0 : operation) {
        case CFA_ADVANCE_LOC: advance = low; break;
        case CFA_ADVANCE_LOC1: advance = read_fixed(code, 1); break;
        case CFA_ADVANCE_LOC2: advance = read_fixed(code, 2); break;
        case CFA_ADVANCE_LOC4: advance = read_fixed(code, 4); break;
        case CFA_NOP: break;
        case CFA_GNU_ARGS_SIZE: read_unsigned(code); break;

        case CFA_OFFSET: set(state, low, AT_OFFSET, read_unsigned(code) * cie->data_factor); break;
        case CFA_OFFSET_EXTENDED:
        case CFA_OFFSET_EXTENDED_SF:
            column = read_unsigned(code);
            set(state, column, AT_OFFSET, read_leb(code, operation == CFA_OFFSET_EXTENDED_SF) * cie->data_factor);
            break;
        case CFA_RESTORE: restore(state, cie, low); break;
        case CFA_RESTORE_EXTENDED: restore(state, cie, read_unsigned(code)); break;
        case CFA_UNDEFINED: set(state, read_unsigned(code), UNDEFINED, 0); break;
        case CFA_SAME_VALUE: set(state, read_unsigned(code), SAME, 0); break;
        case CFA_REGISTER:
        case CFA_VAL_OFFSET:
        case CFA_VAL_OFFSET_SF:
            set(state, read_unsigned(code), ELSEWHERE, 0);
            read_unsigned(code);
            break;
        case CFA_EXPRESSION:
        case CFA_VAL_EXPRESSION: {
            column = read_unsigned(code);
            struct reader expression = take(code, read_unsigned(code));
            set(state, column, operation == CFA_EXPRESSION ? how_by_expression(expression) : ELSEWHERE, 0);
            break;
        }

        case CFA_REMEMBER_STATE:
            if (*depth == DEEPEST_STATE)
                code->failed = true;
            else
                stack[(*depth)++] = *state;
            break;
        case CFA_RESTORE_STATE:
            if (*depth == 0)
                code->failed = true;
            else
                *state = stack[--*depth];
            break;

        case CFA_DEF_CFA:
            state->rule = rule_by_register(read_unsigned(code));
            state->cfa_offset = read_unsigned(code);
            break;
        case CFA_DEF_CFA_SF:
            state->rule = rule_by_register(read_unsigned(code));
            state->cfa_offset = read_signed(code) * cie->data_factor;
            break;
        case CFA_DEF_CFA_REGISTER: state->rule = rule_by_register(read_unsigned(code)); break;
        case CFA_DEF_CFA_OFFSET: state->cfa_offset = read_unsigned(code); break;
        case CFA_DEF_CFA_OFFSET_SF: state->cfa_offset = read_signed(code) * cie->data_factor; break;
        case CFA_DEF_CFA_EXPRESSION: define_cfa_by_expression(state, take(code, read_unsigned(code))); break;
        default: code->failed = true;
        }
        if (advance && !code->failed)
            return advance;
    }
    return 0;
}

static bool read_cie(struct reader section, u64 offset, struct cie *cie)
{
    section.at = offset;
    u64 length = read_fixed(&section, 4);
    struct reader body = take(&section, length);
    if (length > LONGEST_CIE || read_fixed(&body, 4) != 0)
        return false;
    u64 version = read_fixed(&body, 1);
    struct reader letters = body;
    while (read_fixed(&body, 1)) {
    }
    *cie = (struct cie){.code_factor = read_unsigned(&body)};
    cie->data_factor = read_signed(&body);
    if ((version != 1 && version != 3) || read_unsigned(&body) != RETURN_ADDRESS)
        return false;
    u8 letter = read_fixed(&letters, 1);
    cie->augmented = letter == 'z';
    struct reader data = take(&body, cie->augmented ? read_unsigned(&body) : 0);
    while (cie->augmented && (letter = read_fixed(&letters, 1))) {
        if (letter == 'R')
            cie->encoding = read_fixed(&data, 1);
        else if (letter == 'L')
            read_fixed(&data, 1);
        else if (letter == 'P')
            read_encoded(&data, read_fixed(&data, 1) & 0x0f);
        else if (letter == 'S')
            cie->signal_frame = true;
        else
            break;
    }
    struct state initial = {0}, stack[DEEPEST_STATE];
    int depth = 0;
    run(&body, cie, &initial, stack, &depth);
    cie->initial = initial;
    return !letter && !body.failed && !data.failed;
}

static bool compile_function(struct reader *body, const struct cie *cie, struct output *output)
{
    u64 address = read_encoded(body, cie->encoding), size = read_encoded(body, cie->encoding & 0x0f);
    take(body, cie->augmented ? read_unsigned(body) : 0);
    if (body->failed || !size)
        return !body->failed;
    if (address >> 32 || size >> 32 || (address + size) >> 32)
        return false;
    u64 end = address + size;
    struct state state = cie->initial, stack[DEEPEST_STATE];
    int depth = 0;
    for (u64 advance = 1; advance && address < end;) {
        advance = run(body, cie, &state, stack, &depth) * (u32)cie->code_factor;
        emit(output, address, body->failed ? RULE_NONE : recipe_of(cie, &state));
        address += advance;
    }
    emit(output, end, RULE_NONE);
    return !body->failed;
}

/* Gives the number of rows, in the section's order, and counts the entries that were damaged. */
u64 compile_eh_frame(const u8 *bytes, u64 size, u64 address, struct row *rows, u64 capacity, u64 *damaged)
{
    struct reader section = {bytes, address, 0, size, false};
    struct output output = {rows, 0, capacity};
    *damaged = 0;
    while (has_more(&section)) {
        u64 length = read_fixed(&section, 4), body_at = section.at;
        if (!length)
            break;
        struct reader body = take(&section, length);
        u64 back_to_cie = read_fixed(&body, 4);
        struct cie cie;
        if (body.failed)
            ++*damaged;
        else if (back_to_cie)
            *damaged += back_to_cie > body_at || !read_cie(section, body_at - back_to_cie, &cie) ||
                        !compile_function(&body, &cie, &output);
    }
    return output.count;
}
