#include "nnue/block.h"

enum {
    OWN_KING = 5 * 64,   // the first of the inputs that stand for the viewer's king
    BUCKET_CLASSES = 16, // more king buckets than this share a place in the order
    SORT_KEYS = BUCKET_CLASSES * BUCKET_CLASSES * (SLOTS + 1),
};

INLINE const int16_t *inputs_of(const StokerStep *step, int side, size_t position) {
    return step->inputs[side] + position * SLOTS;
}

INLINE uint16_t count_pieces(const int16_t *inputs) {
    uint16_t pieces = 0;
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) pieces += inputs[slot] >= 0;
    return pieces;
}

// With several kings, the one on the lowest square counts; with none, h8 does.
INLINE uint8_t king_square(const int16_t *inputs) {
    uint16_t square = 63;
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) {
        const uint16_t past_first = (uint16_t)(inputs[slot] - OWN_KING);
        square = past_first < square ? past_first : square;
    }
    return (uint8_t)square;
}

// The same piece as the other side sees it.
INLINE uint16_t opposite(uint16_t input) {
    return (uint16_t)((input < INPUTS / 2 ? input + INPUTS / 2 : input - INPUTS / 2) ^ 56);
}

static bool sees_kings(const StokerStep *step) {
    uint16_t any = 0;
    for (int square = 0; square < 64; square++)
        any |= step->king_offset[square] | step->king_flip[square];
    return any;
}

void sort_positions(const StokerStep *step, int first, int end, Entry *unsorted, Entry *order) {
    uint16_t king_keys[2][64];
    for (int square = 0; square < 64; square++) {
        king_keys[1][square] = step->king_offset[square] / INPUTS % BUCKET_CLASSES * (SLOTS + 1);
        king_keys[0][square] = king_keys[1][square] * BUCKET_CLASSES;
    }
    const bool by_king = sees_kings(step);
    uint32_t starts[SORT_KEYS + 1] = {0};
    for (int position = first; position < end; position++) {
        Entry entry = {.position = position, .pieces = count_pieces(inputs_of(step, 0, position))};
        for (int side = 0; by_king && side < 2; side++)
            entry.kings[side] = king_square(inputs_of(step, side, position));
        entry.key = king_keys[0][entry.kings[0]] + king_keys[1][entry.kings[1]] + entry.pieces;
        unsorted[position - first] = entry;
        starts[entry.key + 1]++;
    }
    for (int key = 0; key < SORT_KEYS; key++)
        starts[key + 1] += starts[key];
    for (int i = 0; i < end - first; i++)
        order[starts[unsorted[i].key]++] = unsorted[i];
}

// What a position's inputs may turn out to be.
enum { INVALID = 1, NOT_SYMMETRIC = 2 };

INLINE uint16_t examine(const int16_t *stm, const int16_t *nstm, uint16_t pieces) {
    uint16_t found = 0;
    VECTORISED for (uint16_t slot = 0; slot < SLOTS; slot++) {
        const uint16_t ours = (uint16_t)stm[slot], theirs = (uint16_t)nstm[slot];
        const uint16_t as_piece = ((ours >= INPUTS) | (theirs >= INPUTS) ? INVALID : 0) |
                                  (theirs != opposite(ours) ? NOT_SYMMETRIC : 0);
        const uint16_t as_padding = (ours & theirs) != UINT16_MAX ? INVALID : 0;
        found |= slot < pieces ? as_piece : as_padding;
    }
    return found;
}

INLINE void find_rows(uint16_t *restrict rows, const int16_t *inputs, uint16_t offset,
                      uint16_t flip, uint16_t padding) {
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) rows[slot] =
        inputs[slot] < 0 ? padding : (uint16_t)(offset + (inputs[slot] ^ flip));
}

int fill_block(Block *block, const StokerStep *step, const Entry *order, int size) {
    enum { AHEAD = 16 };
    const uint16_t padding = (uint16_t)zero_row(step);
    uint16_t found = sees_kings(step) ? NOT_SYMMETRIC : 0;
    for (int i = 0; i < size; i++) {
        const int position = order[i].position, pieces = order[i].pieces;
        found |= examine(inputs_of(step, 0, position), inputs_of(step, 1, position), pieces);
        if (found & INVALID)
            return position;
        for (int side = 0; side < 2; side++) {
            if (i + AHEAD < size)
                __builtin_prefetch(inputs_of(step, side, order[i + AHEAD].position));
            const int king = order[i].kings[side];
            find_rows(block->views[side].rows[i], inputs_of(step, side, position),
                      step->king_offset[king], step->king_flip[king], padding);
        }
        block->position[i] = position;
        block->pieces[i] = (uint8_t)pieces;
        block->head[i] = step->head_of[pieces];
    }
    for (int i = size; i % POSITION_GROUP; i++) {
        block->pieces[i] = block->head[i] = 0;
        for (int slot = 0; slot < SLOTS; slot++)
            block->views[0].rows[i][slot] = block->views[1].rows[i][slot] = padding;
    }
    memset(block->output, 0, sizeof block->output);
    block->loss_sum = 0;
    block->size = size;
    block->symmetric = !(found & NOT_SYMMETRIC);
    return -1;
}

// Put the rows that have a count into `used`, the most frequent first, and return how many.
static int sort_rows(uint16_t *used, const uint32_t *counts, int row_count) {
    uint16_t rows[BLOCK * SLOTS + 1], starts[BLOCK * SLOTS + 1];
    uint32_t longest = 0;
    int found = 0;
    for (int row = 0; row < row_count; row++) {
        rows[found] = (uint16_t)row;
        found += counts[row] > 0;
        longest = counts[row] > longest ? counts[row] : longest;
    }
    memset(starts, 0, (longest + 1) * sizeof *starts);
    for (int i = 0; i < found; i++)
        starts[longest - counts[rows[i]] + 1]++;
    for (uint32_t rank = 0; rank < longest; rank++)
        starts[rank + 1] += starts[rank];
    for (int i = 0; i < found; i++)
        used[starts[longest - counts[rows[i]]]++] = rows[i];
    return found;
}

// Give each used row's list its room, and turn the row's count into the place of its first entry.
static void lay_out_lists(View *view, int used, uint32_t *cursors, int padding) {
    RowLists *lists = &view->own_lists;
    lists->groups = (used + ROW_GROUP - 1) / ROW_GROUP;
    for (int i = used; i % ROW_GROUP; i++)
        view->used_rows[i] = (uint16_t)padding;
    uint32_t start = 0;
    for (int group = 0; group < lists->groups; group++) {
        const uint16_t *rows = &view->used_rows[group * ROW_GROUP];
        lists->length[group] = (uint16_t)cursors[rows[0]];
        for (int member = 0; member < ROW_GROUP; member++)
            cursors[rows[member]] = start + member;
        start += lists->length[group] * ROW_GROUP;
    }
    for (uint32_t i = 0; i < start; i++)
        lists->places[i] = NO_POSITION;
}

static void list_view(View *view, const Block *block, uint32_t *cursors, int row_count) {
    for (int i = 0; i < block->size; i++)
        for (int slot = 0, pieces = block->pieces[i]; slot < pieces; slot++)
            cursors[view->rows[i][slot]]++;
    const int used = sort_rows(view->used_rows, cursors, row_count);
    lay_out_lists(view, used, cursors, row_count);
    for (int i = 0; i < block->size; i++)
        for (int slot = 0, pieces = block->pieces[i]; slot < pieces; slot++) {
            uint32_t *cursor = &cursors[view->rows[i][slot]];
            view->own_lists.places[*cursor] = (uint16_t)(i * PLACE_STEP);
            *cursor += ROW_GROUP;
        }
    for (int i = 0; i < used; i++)
        cursors[view->used_rows[i]] = 0;
    view->lists = &view->own_lists;
}

void list_by_row(Block *block, const StokerStep *step, uint32_t *cursors) {
    View *stm = &block->views[0], *nstm = &block->views[1];
    list_view(stm, block, cursors, zero_row(step));
    if (!block->symmetric) {
        list_view(nstm, block, cursors, zero_row(step));
        return;
    }
    // A row is on for nstm in just those positions in which its opposite is on for stm.
    nstm->lists = stm->lists;
    for (int i = 0; i < stm->lists->groups * ROW_GROUP; i++) {
        const uint16_t row = stm->used_rows[i];
        nstm->used_rows[i] = row < INPUTS ? opposite(row) : row;
    }
}
