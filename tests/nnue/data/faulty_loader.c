// The example loader, with its handles counted, and with the fault that FAULT names.
#include <stdlib.h>
#include <string.h>

#define batch_new sound_batch_new
#define batch_drop sound_batch_drop
#define file_reader_new sound_file_reader_new
#define close_file sound_close_file
#define try_to_load_batch sound_try_to_load_batch
#include "custom_loader.c"
#undef batch_new
#undef batch_drop
#undef file_reader_new
#undef close_file
#undef try_to_load_batch

int live_batches, live_readers;

static bool has(const char *fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }

Batch *batch_new(uint32_t batch_size, float scale, float wdl) {
    return has("no batch") ? NULL : (live_batches++, sound_batch_new(batch_size, scale, wdl));
}

void batch_drop(Batch *batch) {
    live_batches--;
    sound_batch_drop(batch);
}

Reader *file_reader_new(const char *path) {
    return has("no reader") ? NULL : (live_readers++, sound_file_reader_new(path));
}

void close_file(Reader *reader) {
    live_readers--;
    sound_close_file(reader);
}

bool try_to_load_batch(Reader *reader, Batch *batch) {
    if (!sound_try_to_load_batch(reader, batch))
        return false;
    if (has("long"))
        batch->size++;
    if (has("empty"))
        batch->size = 0;
    if (has("many pieces"))
        batch->pieces = 1 << 30;
    if (has("row"))
        batch->rows[batch->pieces - 1] = (int16_t)batch->size;
    if (has("order"))
        batch->rows[0] = 1;
    if (has("crowded"))
        memset(batch->rows, 0, batch->pieces * sizeof *batch->rows);
    if (has("stm"))
        batch->stm[3] = 768;
    if (has("nstm"))
        batch->nstm[3] = -1;
    if (has("target"))
        batch->targets[1] = NAN;
    return !has("whole batches only") || batch->size == batch->capacity;
}
