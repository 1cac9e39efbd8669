// Dispatch to each format's decoder.
#include <math.h>

#include "formats/decoder.h"

DecodeReport stoker_decode(const DecodeOptions *options, const uint8_t *bytes, size_t size,
                           uint64_t seed, void *output, size_t capacity) {
    static void (*const decoders[])(Decoder *) = {
        [FORMAT_BULLET] = decode_bullet,   [FORMAT_FORGE] = decode_forge,
        [FORMAT_MARLIN] = decode_marlin,   [FORMAT_VIRI] = decode_viri,
        [FORMAT_BINPACK] = decode_binpack, [FORMAT_PLAIN] = decode_plain,
        [FORMAT_TEXT] = decode_text,       [FORMAT_PGN] = decode_pgn,
    };
    Decoder decoder = {*options, bytes, bytes + size, seed, output, capacity, {0}};
    decoders[options->format](&decoder);
    return decoder.report;
}

size_t stoker_find_boundary(ChessFormat format, const uint8_t *bytes, size_t size) {
    switch (format) {
    case FORMAT_VIRI:
        return find_viri_boundary(bytes, size);
    case FORMAT_PLAIN:
        return find_plain_boundary(bytes, size);
    case FORMAT_TEXT:
        return find_text_boundary(bytes, size);
    case FORMAT_PGN:
        return find_pgn_boundary(bytes, size);
    default:
        return 0; // records are found by arithmetic, and chunks by their headers
    }
}

int rounded_score(double score) {
    return score > INT16_MAX ? INT16_MAX : score < -INT16_MAX ? -INT16_MAX : (int)lround(score);
}
