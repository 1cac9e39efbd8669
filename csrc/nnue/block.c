#include "nnue/block.h"

#include "nnue/features_768.h"

enum {
    BUCKET_CLASSES = 16, // buckets beyond this many share sort keys
    SORT_KEYS = BUCKET_CLASSES * BUCKET_CLASSES * (SLOTS + 1),
};

INLINE const int16_t *indices_of(const StokerStep *step, int side, size_t position) {
    return step->indices[side] + position * SLOTS;
}

INLINE uint16_t count_active(const int16_t *indices) {
    uint16_t active = 0;
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) active += indices[slot] >= 0;
    return active;
}

void sort_positions(const StokerStep *step, int first, int end, SortEntry *unsorted,
                    SortEntry *order) {
    uint16_t keys[2][64];
    for (int king = 0; king < 64; king++) {
        keys[1][king] = bucket_of(step, king) % BUCKET_CLASSES * (SLOTS + 1);
        keys[0][king] = keys[1][king] * BUCKET_CLASSES;
    }
    const bool by_king = uses_kings(step);
    uint32_t starts[SORT_KEYS + 1] = {0};
    for (int position = first; position < end; position++) {
        SortEntry entry = {.position = position,
                           .active = count_active(indices_of(step, 0, position))};
        for (int side = 0; by_king && side < 2; side++)
            entry.kings[side] = king_square(indices_of(step, side, position));
        entry.key = keys[0][entry.kings[0]] + keys[1][entry.kings[1]] + entry.active;
        unsorted[position - first] = entry;
        starts[entry.key + 1]++;
    }
    for (int key = 0; key < SORT_KEYS; key++)
        starts[key + 1] += starts[key];
    for (int i = 0; i < end - first; i++)
        order[starts[unsorted[i].key]++] = unsorted[i];
}

void list_positions(const StokerStep *step, int first, int end, SortEntry *entries) {
    for (int position = first; position < end; position++) {
        prefetch_to_l2(indices_of(step, 1, position)); // for fill_block
        *entries++ = (SortEntry){position, .active = count_active(indices_of(step, 0, position))};
    }
}

void sort_by_active(const SortEntry *entries, int size, SortEntry *order) {
    int starts[SLOTS + 2] = {0};
    for (int i = 0; i < size; i++)
        starts[entries[i].active + 1]++;
    for (int active = 0; active < SLOTS; active++)
        starts[active + 1] += starts[active];
    for (int i = 0; i < size; i++)
        order[starts[entries[i].active]++] = entries[i];
}

// The flags that check_indices returns.
enum { INVALID = 1, NOT_SYMMETRIC = 2 };

INLINE uint16_t check_indices(const int16_t *stm, const int16_t *nstm, uint16_t active) {
    uint16_t found = 0;
    VECTORISED for (uint16_t slot = 0; slot < SLOTS; slot++) {
        const uint16_t ours = (uint16_t)stm[slot], theirs = (uint16_t)nstm[slot];
        const uint16_t as_feature =
            (((ours >= BATCH_FEATURES) | (theirs >= BATCH_FEATURES)) ? INVALID : 0) |
            (theirs != opposite(ours) ? NOT_SYMMETRIC : 0);
        const uint16_t as_padding = (ours & theirs) != UINT16_MAX ? INVALID : 0;
        found |= slot < active ? as_feature : as_padding;
    }
    return found;
}

int fill_block(Block *block, const StokerStep *step, const SortEntry *order, int size) {
    enum { AHEAD = 16 };
    const uint16_t padding = (uint16_t)zero_row(step);
    uint16_t found = uses_kings(step) ? NOT_SYMMETRIC : 0;
    for (int i = 0; i < size; i++) {
        const int position = order[i].position, active = order[i].active;
        found |=
            check_indices(indices_of(step, 0, position), indices_of(step, 1, position), active);
        if (found & INVALID)
            return position;
        for (int side = 0; side < 2; side++) {
            if (i + AHEAD < size)
                __builtin_prefetch(indices_of(step, side, order[i + AHEAD].position));
            find_rows(block->perspectives[side].rows[i], indices_of(step, side, position), step,
                      order[i].kings[side], padding);
        }
        block->position[i] = position;
        block->active[i] = (uint8_t)active;
        block->head[i] = step->head_of[active];
    }
    for (int i = size; i % POSITION_GROUP; i++) {
        block->active[i] = block->head[i] = 0;
        for (int slot = 0; slot < SLOTS; slot++)
            block->perspectives[0].rows[i][slot] = block->perspectives[1].rows[i][slot] = padding;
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

// Reserve each used row's list, and turn the row's count into the index of its first entry.
static void lay_out_lists(PerspectiveRows *perspective, int used, uint32_t *cursors, int padding) {
    RowLists *lists = &perspective->own_lists;
    lists->groups = (used + ROW_GROUP - 1) / ROW_GROUP;
    for (int i = used; i % ROW_GROUP; i++)
        perspective->used_rows[i] = (uint16_t)padding;
    uint32_t start = 0;
    for (int group = 0; group < lists->groups; group++) {
        const uint16_t *rows = &perspective->used_rows[group * ROW_GROUP];
        lists->length[group] = (uint16_t)cursors[rows[0]];
        for (int member = 0; member < ROW_GROUP; member++)
            cursors[rows[member]] = start + member;
        start += lists->length[group] * ROW_GROUP;
    }
    lists->entries = (int)start;
    for (uint32_t i = 0; i < start; i++)
        lists->offsets[i] = NO_POSITION;
}

static void list_perspective(PerspectiveRows *perspective, const Block *block, uint32_t *cursors,
                             int row_count) {
    for (int i = 0; i < block->size; i++)
        for (int slot = 0, active = block->active[i]; slot < active; slot++)
            cursors[perspective->rows[i][slot]]++;
    const int used = sort_rows(perspective->used_rows, cursors, row_count);
    lay_out_lists(perspective, used, cursors, row_count);
    for (int i = 0; i < block->size; i++)
        for (int slot = 0, active = block->active[i]; slot < active; slot++) {
            uint32_t *cursor = &cursors[perspective->rows[i][slot]];
            perspective->own_lists.offsets[*cursor] = (uint16_t)(i * OFFSET_STEP);
            *cursor += ROW_GROUP;
        }
    for (int i = 0; i < used; i++)
        cursors[perspective->used_rows[i]] = 0;
    perspective->lists = &perspective->own_lists;
}

void list_by_row(Block *block, const StokerStep *step, uint32_t *cursors) {
    PerspectiveRows *stm = &block->perspectives[0], *nstm = &block->perspectives[1];
    list_perspective(stm, block, cursors, zero_row(step));
    if (!block->symmetric) {
        list_perspective(nstm, block, cursors, zero_row(step));
        return;
    }
    // A feature is active for nstm in just the positions in which its opposite is active for stm.
    nstm->lists = stm->lists;
    for (int i = 0; i < stm->lists->groups * ROW_GROUP; i++) {
        const uint16_t row = stm->used_rows[i];
        nstm->used_rows[i] = row < step->features ? opposite(row) : row;
    }
}
