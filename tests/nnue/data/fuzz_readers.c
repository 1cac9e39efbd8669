// A libFuzzer target for the readers. FUZZ_FORMATS lists the numbers of the formats to try, such as
// "012". An input is eight bytes that choose the options, and then the content of a file.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/formats_api.h"

#define OPTION_BYTES 8

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()))

static const char *formats;
static float expected_results[1 << 16];

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    formats = getenv("FUZZ_FORMATS");
    CHECK(formats && *formats);
    return 0;
}

static DecodeOptions read_options(const uint8_t choice[OPTION_BYTES]) {
    DecodeOptions options = {
        .format = formats[choice[0] % strlen(formats)] - '0',
        .columns = choice[1] & 3,
        .table = {"\0\0\0,;|\t "[choice[4] & 7], choice[4] >> 3 & 3, (choice[5] & 3) - 1,
                  (choice[5] >> 2 & 3) - 1, (choice[5] >> 4 & 7) - 1},
        .signed_results = choice[1] & 4,
        .score_view = (choice[1] >> 3 & 3) % 3,
        .result_view = (choice[1] >> 5 & 3) % 3,
        .filter = {.min_ply = choice[2] & 1 ? 16 : 0,
                   .max_ply = INT32_MAX,
                   .max_score = choice[2] & 2 ? 10000 : INT16_MAX,
                   .max_pieces = 32,
                   .skip_checks = choice[2] & 4,
                   .skip_captures = choice[2] & 8,
                   .skip_promotions = choice[2] & 16,
                   .skip_castling = choice[2] & 32,
                   .skip_unscored = choice[2] & 64,
                   .skip_randomly = choice[2] & 128 ? 1u << 31 : 0,
                   .has_rare_rules = choice[6] || choice[7],
                   .max_disagreement = choice[7] ? (choice[7] - 1) * 16 : INT16_MAX},
        .holdout = choice[3] & 1 ? 1u << 31 : 0,
        .keep_holdout = (choice[3] & 3) == 3,
        .skip_bad = choice[3] & 4,
    };
    for (int pieces = 0; pieces <= 32; pieces++) // none, half or all
        options.filter.skip_by_pieces[pieces] = (uint64_t)((choice[6] >> pieces % 4 * 2 & 3) % 3)
                                                << 31;
    return options;
}

// Kernels index their weights with these features, and find the kings among them.
static void check_sample(const ChessSample *sample) {
    int16_t features[2][32];
    float target;
    int pieces = __builtin_popcountll(sample->occupied);
    CHECK(pieces <= 32);
    CHECK(sample->score != NO_SCORE || sample->result != NO_RESULT);
    stoker_chess768_indices(sample, 1, features[0], features[1]);
    stoker_fill_targets(sample, 1, expected_results, 0.5f, &target);
    CHECK(target >= 0 && target <= 1);
    int kings[2] = {0};
    for (int i = 0; i < pieces; i++) {
        int feature = features[0][i];
        CHECK(feature >= 0 && feature < 768 && features[1][i] == ((feature + 384) % 768 ^ 56));
        kings[feature / 384] += feature % 384 >= 320;
    }
    CHECK(kings[0] == 1 && kings[1] == 1);
    for (int i = pieces; i < 32; i++)
        CHECK(features[0][i] == -1 && features[1][i] == -1);
}

static void check_rare_rules(const ChessSample *sample, const ChessFilter *filter) {
    CHECK(filter->skip_by_pieces[__builtin_popcountll(sample->occupied)] < 1ull << 32);
    if (sample->score == NO_SCORE || abs(sample->score) == 32002 || sample->result == NO_RESULT)
        return;
    CHECK(sample->score <= filter->max_disagreement || sample->result > RESULT_WIN * 3 / 4);
    CHECK(sample->score >= -filter->max_disagreement || sample->result < RESULT_WIN / 4);
}

// Games that are written as viriformat must all read again.
static void check_as_games(const ChessPosition *positions, size_t count) {
    const DecodeOptions options = {
        .format = FORMAT_VIRI,
        .filter = {.max_ply = INT32_MAX, .max_score = INT16_MAX, .max_pieces = 32}};
    uint8_t *games = malloc(count * 40 + 1); // a record, an entry and an end mark for each
    EncodeReport report = {0};
    size_t size = stoker_encode(FORMAT_VIRI, positions, count, count % 3, games, &report);
    DecodeReport decoded = stoker_decode(&options, games, size, 0, NULL, 0);
    CHECK(!decoded.fault && decoded.kept == report.written);
    free(games);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t input_size) {
    if (input_size < OPTION_BYTES)
        return 0;
    DecodeOptions options = read_options(input);
    const uint8_t *bytes = input + OPTION_BYTES;
    size_t size = input_size - OPTION_BYTES;
    CHECK(stoker_find_boundary(options.format, bytes, size) <= size);

    // Too little room at first, and then just enough, so that ASan sees any write beyond it.
    ChessPosition positions[2];
    options.full_positions = true;
    DecodeReport first = stoker_decode(&options, bytes, size, 1, positions, 2);
    CHECK(first.kept <= first.seen && first.bad_bytes <= size);
    CHECK(first.fault ? first.bad_records && first.fault_offset <= size : !first.bad_records);

    ChessPosition *all = malloc(first.kept * sizeof *all + 1);
    stoker_decode(&options, bytes, size, 1, all, first.kept);
    check_as_games(all, first.kept);
    free(all);

    ChessSample *samples = malloc(first.kept * sizeof *samples);
    options.full_positions = false;
    DecodeReport second = stoker_decode(&options, bytes, size, 1, samples, first.kept);
    // Only the tools are given a position of PGN that has neither a score nor a result.
    CHECK(options.format == FORMAT_PGN ? second.kept <= first.kept : second.kept == first.kept);
    CHECK(second.bad_records == first.bad_records);
    for (size_t i = 0; i < second.kept; i++) {
        check_sample(&samples[i]);
        check_rare_rules(&samples[i], &options.filter);
    }
    free(samples);
    return 0;
}
