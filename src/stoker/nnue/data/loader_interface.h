// The eleven functions that a shared library exports to be used as BatchLoader(library=...).
//
// stoker calls them from one thread at a time, and frees each handle exactly once.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
#define LOADER_LINKAGE extern "C"
#else
#define LOADER_LINKAGE
#endif

#ifdef _WIN32
#define LOADER_API LOADER_LINKAGE __declspec(dllexport)
#else
#define LOADER_API LOADER_LINKAGE __attribute__((visibility("default")))
#endif

// The library defines these as it likes.
typedef struct Batch Batch;
typedef struct Reader Reader;

// An empty batch with room for `batch_size` positions, at most 32768. NULL on failure.
// Its targets are wdl*result + (1 - wdl)*sigmoid(score/scale), for the side to move.
LOADER_API Batch *batch_new(uint32_t batch_size, float scale, float wdl);
LOADER_API void batch_drop(Batch *batch);

// The number of positions held, and of pieces in all of them. A position has at most 32.
LOADER_API uint32_t batch_get_len(Batch *batch);
LOADER_API uint32_t batch_get_total_features(Batch *batch);

// For each piece, in the order of their positions: the number of its position, and its feature
// in each perspective, which is 384*theirs + 64*type + square with the ranks flipped for Black.
LOADER_API int16_t *get_row_features(Batch *batch);
LOADER_API int16_t *get_stm_features(Batch *batch);
LOADER_API int16_t *get_nstm_features(Batch *batch);

// For each position, a target from 0 to 1.
LOADER_API float *get_targets(Batch *batch);

// NULL on failure.
LOADER_API Reader *file_reader_new(const char *path);
LOADER_API void close_file(Reader *reader);

// Replace the batch's content with the file's next positions. False once there are no more.
// A last batch may be short: return true for it.
LOADER_API bool try_to_load_batch(Reader *reader, Batch *batch);
