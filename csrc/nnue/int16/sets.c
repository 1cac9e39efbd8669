// The feature sets' rows: listed by position for the forward pass, and by row for the backward.
//
// A block uses most of these rows only once or twice, so the lists by row cover a span of blocks.
#include "nnue/feature_sets_api.h"
#include "nnue/features_768.h"
#include "nnue/int16/workspace.h"

enum { LINES_OF_DELTAS = sizeof(Deltas) / CACHE_LINE, ROWS_AHEAD = 8, TERMS_AHEAD = 12 };

_Static_assert(2 * MAX_SPAN * LINES_OF_DELTAS <= UINT16_MAX, "a delta's line is listed in 16 bits");

static void fill_boards(int8_t (*boards)[64], const StokerStep *step, const Block *block,
                        int side) {
    memset(boards, -1, block->size * sizeof *boards);
    for (int i = 0; i < block->size; i++) {
        const int16_t *indices = step->indices[side] + (size_t)block->position[i] * SLOTS;
        const int flip = step->king_flip[king_square(indices)];
        for (int slot = 0; slot < block->active[i]; slot++)
            boards[i][(indices[slot] ^ flip) % 64] = (int8_t)(indices[slot] / 64);
    }
}

// Returns the most features that a board has.
static int compute_set(const StokerFeatureSet *set, const int8_t *boards, int count,
                       int32_t *indices) {
    if (set->kind == SET_THREATS)
        return stoker_threats(set->targets, boards, count, set->slots, indices);
    return stoker_pawn_pairs(boards, count, set->slots, indices);
}

int list_set_rows(const Workspace *space, int number, int side) {
    const StokerInt16Step *kernel = space->kernel;
    BlockResult *result = &space->results[number];
    const Block *block = &result->block;
    int8_t boards[BLOCK][64];
    fill_boards(boards, &space->step, block, side);
    const int32_t *computed[STOKER_MAX_SETS];
    int widths[STOKER_MAX_SETS];
    int32_t *unused = space->set_indices;
    for (int each = 0; each < kernel->set_count; each++) {
        const StokerFeatureSet *set = &kernel->sets[each];
        computed[each] = unused;
        widths[each] =
            set->kind == SET_GIVEN ? set->slots : compute_set(set, *boards, block->size, unused);
        for (int i = 0; widths[each] > set->slots; i++) // find the board that has too many
            if (compute_set(set, boards[i], 1, unused) > set->slots) {
                result->invalid = block->position[i];
                widths[each] = 0;
            }
        unused += BLOCK * set->slots;
    }

    uint32_t *rows = set_rows_of(space, number, side), *starts = result->set_starts[side];
    uint32_t count = 0, longest = 0;
    for (int i = 0; i < BLOCK; i++) {
        starts[i] = count;
        uint32_t first_row = first_set_row(&space->step);
        for (int each = 0; each < kernel->set_count && i < block->size; each++) {
            const StokerFeatureSet *set = &kernel->sets[each];
            const int32_t *indices =
                set->kind == SET_GIVEN
                    ? set->indices + (2 * (size_t)block->position[i] + side) * set->slots
                    : computed[each] + i * set->slots;
            for (int slot = 0, width = widths[each]; slot < width; slot++) {
                rows[count] = first_row + (uint32_t)indices[slot];
                count += indices[slot] >= 0; // padding is overwritten
            }
            first_row += set->rows;
        }
        longest = count - starts[i] > longest ? count - starts[i] : longest;
    }
    starts[BLOCK] = count;
    return (int)longest;
}

// Only a given set can list a row twice for one position. Rows that share a counter raise the
// bound.
int most_set_terms(const Workspace *space, int number, int side) {
    enum { COUNTERS = 2048 };
    const BlockResult *result = &space->results[number];
    bool may_repeat = false;
    for (int each = 0; each < space->kernel->set_count; each++)
        may_repeat |= space->kernel->sets[each].kind == SET_GIVEN;
    if (!may_repeat)
        return result->block.size;
    const uint32_t *rows = set_rows_of(space, number, side);
    int counts[COUNTERS] = {0}, most = 0;
    for (uint32_t entry = 0; entry < result->set_starts[side][BLOCK]; entry++)
        most = at_least(most, ++counts[rows[entry] % COUNTERS]);
    return most;
}

static uint32_t *ends_of(const Workspace *space, int span) {
    return space->set_ends + (size_t)span * space->kernel->used_count;
}

static uint16_t *lists_of(const Workspace *space, int span) {
    return space->set_lists + (size_t)span * 2 * space->span_blocks * space->set_capacity;
}

// A counting sort of the span's deltas by the places of their rows.
void list_sets_by_row(const Workspace *space, int span) {
    const int first = span * space->span_blocks, used = space->kernel->used_count;
    const int sides = 2 * at_most(space->span_blocks, space->blocks - first);
    uint32_t *cursors = ends_of(space, span);
    uint16_t *lists = lists_of(space, span);
    memset(cursors, 0, used * sizeof *cursors);
    for (int each = 0; each < sides; each++) {
        const uint32_t *rows = set_rows_of(space, first + each / 2, each % 2);
        const uint32_t count = space->results[first + each / 2].set_starts[each % 2][BLOCK];
        for (uint32_t entry = 0; entry < count; entry++)
            cursors[space->places[rows[entry]]]++;
    }
    for (uint32_t place = 0, start = 0; place < (uint32_t)used; place++) {
        const uint32_t count = cursors[place];
        cursors[place] = start;
        start += count;
    }
    for (int each = 0; each < sides; each++) {
        const uint32_t *rows = set_rows_of(space, first + each / 2, each % 2);
        const uint32_t *starts = space->results[first + each / 2].set_starts[each % 2];
        for (int i = 0; i < BLOCK; i++)
            for (uint32_t entry = starts[i]; entry < starts[i + 1]; entry++)
                lists[cursors[space->places[rows[entry]]]++] =
                    (uint16_t)(each * LINES_OF_DELTAS + i);
    }
}

void add_set_deltas(const Workspace *space, int span, IntTile *gradients) {
    const uint32_t *ends = ends_of(space, span);
    const uint16_t *lists = lists_of(space, span);
    const ShortStrip *lines = (const ShortStrip *)space->deltas;
    const uint32_t count = ends[space->kernel->used_count - 1];
    uint32_t entry = 0;
    for (int place = 0, used = space->kernel->used_count; place < used; place++) {
        UNROLLED for (size_t byte = 0; byte < sizeof(IntTile); byte += CACHE_LINE)
            prefetch_to_l2((const char *)gradients[place + ROWS_AHEAD] + byte);
        while (entry < ends[place]) {
            const uint32_t end = ends[place] - entry < MAX_TERMS ? ends[place] : entry + MAX_TERMS;
            ShortTile sum = {0};
            for (; entry < end; entry++) {
                const ShortStrip *ahead =
                    lines + lists[entry + TERMS_AHEAD < count ? entry + TERMS_AHEAD : entry];
                __builtin_prefetch(ahead);
                __builtin_prefetch(ahead + BLOCK + 1);
                UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                    sum[0][v] += lines[lists[entry]][v];
                    sum[1][v] += lines[lists[entry] + BLOCK + 1][v];
                }
            }
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                add_widened(&gradients[place][0][2 * v], sum[0][v]);
                add_widened(&gradients[place][1][2 * v], sum[1][v]);
            }
        }
    }
}
