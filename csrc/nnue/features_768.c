// Chess768: a piece is the feature 384*theirs + 64*type + square, in each of the two perspectives.
#include "nnue/features_768.h"

#include "formats/formats_api.h"
#include "formats/nibbles.h"

_Static_assert(SLOTS == MAX_PIECES, "the fused step reads the indices that are written here");

bool uses_kings(const StokerStep *step) {
    uint16_t any = step->features < BATCH_FEATURES;
    for (int square = 0; square < 64; square++)
        any |= step->king_offset[square] | step->king_flip[square];
    return any;
}

#define GROUP 64 // samples whose squares are listed before any is read back
#define FEATURE_ON_A1(code) (FEATURES_OF_A_SIDE * (code >> 3 & 1) + 64 * (code & 7))

#if defined(__AVX512BW__) && defined(__BMI2__)

// Compressing a bitboard of the squares that have bit i set gives bit i of every piece's square.
INLINE __m512i square_of_each_piece(Bitboard occupied) {
    static const Bitboard with_bit[6] = {0xaaaaaaaaaaaaaaaa, 0xcccccccccccccccc,
                                         0xf0f0f0f0f0f0f0f0, 0xff00ff00ff00ff00,
                                         0xffff0000ffff0000, 0xffffffff00000000};
    __m512i squares = _mm512_setzero_si512();
    for (int i = 0; i < 6; i++)
        squares = _mm512_mask_add_epi16(squares, (__mmask32)_pext_u64(with_bit[i], occupied),
                                        squares, _mm512_set1_epi16((short)(1 << i)));
    return squares;
}

#define NSTM_FEATURE(code) (FEATURE_ON_A1((code ^ 8)) + 56)

static void write_indices(const ChessSample *samples, size_t count, int16_t *stm, int16_t *nstm) {
    // Each table is repeated, because the lookup reads five bits and the fifth is a neighbour's.
    static const int16_t features[2][32] = {
        {EACH_OF_16(FEATURE_ON_A1, 0), EACH_OF_16(FEATURE_ON_A1, 0)},
        {EACH_OF_16(NSTM_FEATURE, 0), EACH_OF_16(NSTM_FEATURE, 0)}};
    for (size_t i = 0; i < count; i++) {
        __m512i pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)samples[i].pieces));
        __m512i codes = _mm512_or_si512(pairs, _mm512_slli_epi32(pairs, 12));
        __mmask32 used = (__mmask32)bits_below(count_bits(samples[i].occupied));
        __m512i squares = square_of_each_piece(samples[i].occupied);
        for (int side = 0; side < 2; side++) {
            __m512i on_a1 = _mm512_permutexvar_epi16(codes, _mm512_loadu_si512(features[side]));
            __m512i row = _mm512_mask_mov_epi16(_mm512_set1_epi16(-1), used, on_a1 ^ squares);
            _mm512_storeu_si512((side ? nstm : stm) + i * MAX_PIECES, row);
        }
    }
}

#else

// For each pattern of a rank, the files that are occupied, a byte each, and how many there are.
#define COUNT(r)                                                                                   \
    ((r & 1) + (r >> 1 & 1) + (r >> 2 & 1) + (r >> 3 & 1) + (r >> 4 & 1) + (r >> 5 & 1) +          \
     (r >> 6 & 1) + (r >> 7 & 1))
#define LISTED(r, file) ((uint64_t)(r >> file & 1) * file << 8 * COUNT((r & ((1 << file) - 1))))
#define FILES(r)                                                                                   \
    (LISTED(r, 1) | LISTED(r, 2) | LISTED(r, 3) | LISTED(r, 4) | LISTED(r, 5) | LISTED(r, 6) |     \
     LISTED(r, 7))

static const uint64_t OCCUPIED_FILES[256] = {EACH_OF_256(FILES)};
static const uint8_t OCCUPIED_COUNT[256] = {EACH_OF_256(COUNT)};

// Padded with -1. Each write is eight bytes wide, and the next one covers its excess.
INLINE void list_squares(Bitboard occupied, int8_t squares[2 * MAX_PIECES]) {
    for (int rank = 0; rank < 8; rank++, occupied >>= 8) {
        uint64_t listed = OCCUPIED_FILES[occupied & 255] + FILE_A * 8 * rank;
        memcpy(squares, &listed, sizeof listed);
        squares += OCCUPIED_COUNT[occupied & 255];
    }
    memset(squares, -1, MAX_PIECES);
}

#ifdef __AVX2__
// An index's low byte holds its square and two bits of its piece, and the high byte the rest.
#define LOW_BYTE(code) (char)(FEATURE_ON_A1(code) & 255)
#define HIGH_BYTE(code) (char)(FEATURE_ON_A1(code) >> 8)

INLINE void write_row(__m256i codes, __m256i squares, __m256i padding, int16_t *row) {
    const __m256i lows = _mm256_setr_epi8(EACH_OF_16(LOW_BYTE, 0), EACH_OF_16(LOW_BYTE, 0));
    const __m256i highs = _mm256_setr_epi8(EACH_OF_16(HIGH_BYTE, 0), EACH_OF_16(HIGH_BYTE, 0));
    __m256i low = _mm256_shuffle_epi8(lows, codes) | squares | padding;
    __m256i high = _mm256_shuffle_epi8(highs, codes) | padding;
    _mm256_storeu_si256((__m256i *)row, _mm256_unpacklo_epi8(low, high));
    _mm256_storeu_si256((__m256i *)row + 1, _mm256_unpackhi_epi8(low, high));
}

INLINE void write_rows(const uint8_t *pieces, const int8_t *listed, int16_t *stm, int16_t *nstm) {
    __m256i pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)pieces));
    __m256i in_order = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
    // Unpacking works within each half, so the middle quarters are swapped first.
    __m256i codes = _mm256_permute4x64_epi64(in_order, 0xd8);
    __m256i squares = _mm256_permute4x64_epi64(_mm256_loadu_si256((const __m256i *)listed), 0xd8);
    __m256i padding = _mm256_cmpgt_epi8(_mm256_setzero_si256(), squares);
    write_row(codes, squares, padding, stm);
    write_row(codes ^ _mm256_set1_epi8(8), squares ^ _mm256_set1_epi8(56), padding, nstm);
}
#else
INLINE void write_rows(const uint8_t *restrict pieces, const int8_t *restrict squares,
                       int16_t *restrict stm, int16_t *restrict nstm) {
    uint8_t codes[MAX_PIECES];
    VECTORISED for (int i = 0; i < MAX_PIECES / 2; i++) {
        codes[2 * i] = pieces[i] & 15;
        codes[2 * i + 1] = pieces[i] >> 4;
    }
    VECTORISED for (int i = 0; i < MAX_PIECES; i++) {
        int16_t square = squares[i], code = codes[i], padding = square >> 15;
        int16_t ours = (int16_t)((code & 7) * 64 | square), theirs = code > 7 ? 384 : 0;
        stm[i] = (int16_t)(ours + theirs) | padding;
        nstm[i] = (int16_t)((ours ^ 56) + (theirs ^ 384)) | padding;
    }
}
#endif

// Two passes, because a wide read straight after narrow writes would stall.
static void write_indices(const ChessSample *samples, size_t count, int16_t *stm, int16_t *nstm) {
    int8_t squares[GROUP][2 * MAX_PIECES];
    for (size_t i = 0; i < count; i++)
        list_squares(samples[i].occupied, squares[i]);
    for (size_t i = 0; i < count; i++)
        write_rows(samples[i].pieces, squares[i], stm + i * MAX_PIECES, nstm + i * MAX_PIECES);
}

#endif

void stoker_chess768_indices(const ChessSample *samples, size_t count, int16_t *stm,
                             int16_t *nstm) {
    for (size_t first = 0; first < count; first += GROUP) {
        size_t size = count - first < GROUP ? count - first : GROUP;
        write_indices(samples + first, size, stm + first * MAX_PIECES, nstm + first * MAX_PIECES);
    }
}
