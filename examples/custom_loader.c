// A loader of your own. This one reads bulletformat: change `add_record` to read your format.
//
//     cc -O2 -shared -fPIC -I src/stoker/nnue/data examples/custom_loader.c -o loader.so -lm
//     stoker train config.yaml data.library=loader.so data.validation=0
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "loader_interface.h"

#define RECORD_BYTES 32
#define MAX_PIECES 32

struct Batch {
    uint32_t capacity, size, pieces;
    float scale, wdl;
    int16_t *rows, *stm, *nstm;
    float *targets;
};

Batch *batch_new(uint32_t batch_size, float scale, float wdl) {
    Batch *batch = malloc(sizeof *batch);
    if (!batch)
        return NULL;
    size_t max_pieces = (size_t)batch_size * MAX_PIECES;
    *batch = (Batch){
        .capacity = batch_size,
        .scale = scale,
        .wdl = wdl,
        .rows = calloc(max_pieces, sizeof(int16_t)),
        .stm = calloc(max_pieces, sizeof(int16_t)),
        .nstm = calloc(max_pieces, sizeof(int16_t)),
        .targets = calloc(batch_size, sizeof(float)),
    };
    if (batch->rows && batch->stm && batch->nstm && batch->targets)
        return batch;
    batch_drop(batch);
    return NULL;
}

void batch_drop(Batch *batch) {
    free(batch->rows);
    free(batch->stm);
    free(batch->nstm);
    free(batch->targets);
    free(batch);
}

uint32_t batch_get_len(Batch *batch) { return batch->size; }
uint32_t batch_get_total_features(Batch *batch) { return batch->pieces; }
int16_t *get_row_features(Batch *batch) { return batch->rows; }
int16_t *get_stm_features(Batch *batch) { return batch->stm; }
int16_t *get_nstm_features(Batch *batch) { return batch->nstm; }
float *get_targets(Batch *batch) { return batch->targets; }

Reader *file_reader_new(const char *path) { return (Reader *)fopen(path, "rb"); }
void close_file(Reader *reader) { fclose((FILE *)reader); }

// Bytes 0 to 7 mark the occupied squares, and the next 16 hold a 4-bit code for each of those.
// The board, the score and the result are all from the perspective of the side to move.
static void add_record(Batch *batch, const uint8_t record[RECORD_BYTES]) {
    for (int square = 0, piece = 0; square < 64 && piece < MAX_PIECES; square++) {
        if (!(record[square / 8] >> square % 8 & 1))
            continue;
        int code = record[8 + piece / 2] >> piece % 2 * 4 & 15;
        int theirs = code >> 3, type = code & 7;
        batch->rows[batch->pieces] = (int16_t)batch->size;
        batch->stm[batch->pieces] = (int16_t)(384 * theirs + 64 * type + square);
        batch->nstm[batch->pieces] = (int16_t)(384 * !theirs + 64 * type + (square ^ 56));
        batch->pieces++;
        piece++;
    }
    float score = (int16_t)(record[24] | record[25] << 8), result = record[26] / 2.0f;
    float expected = 1 / (1 + expf(-score / batch->scale));
    batch->targets[batch->size++] = batch->wdl * result + (1 - batch->wdl) * expected;
}

bool try_to_load_batch(Reader *reader, Batch *batch) {
    uint8_t record[RECORD_BYTES];
    batch->size = batch->pieces = 0;
    while (batch->size < batch->capacity && fread(record, sizeof record, 1, (FILE *)reader))
        add_record(batch, record);
    return batch->size > 0;
}
