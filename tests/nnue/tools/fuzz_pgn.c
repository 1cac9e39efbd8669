// A libFuzzer target: any bytes as PGN, and what comes of them through each writer and back.
#include <stdlib.h>

#include "formats/formats_api.h"

#define CHECK(condition) ((condition) ? (void)0 : abort())

static void check_round_trip(DecodeOptions options, const ChessPosition *position) {
    uint8_t encoded[MAX_ENCODED_BYTES];
    EncodeReport report = {0};
    size_t size = stoker_encode(options.format, position, 1, MISSING_FILL, encoded, &report);
    DecodeReport decoded = stoker_decode(&options, encoded, size, 0, NULL, 0);
    CHECK(!decoded.fault && decoded.kept == report.written);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    DecodeOptions options = {
        .format = FORMAT_PGN,
        .filter = {.max_ply = INT32_MAX, .max_score = INT16_MAX, .max_pieces = 32},
        .full_positions = true,
        .skip_bad = true,
    };
    size_t room = size / 2; // no move is shorter than two bytes
    ChessPosition *positions = malloc(room * sizeof *positions);
    DecodeReport report = stoker_decode(&options, bytes, size, 0, positions, room);
    CHECK(report.kept <= room && stoker_find_boundary(FORMAT_PGN, bytes, size) <= size);
    CHECK(report.fault_offset <= size);

    static Histograms histograms;
    stoker_add_to_histograms(positions, report.kept, &histograms);
    const ChessFormat formats[] = {FORMAT_BULLET, FORMAT_MARLIN, FORMAT_TEXT};
    for (size_t i = 0; i < report.kept; i++) {
        options.format = formats[(i + size) % 3];
        check_round_trip(options, &positions[i]);
    }
    free(positions);
    return 0;
}
