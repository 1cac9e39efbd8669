// Stockfish's binpack: chunks of chains. A chain is a position, then its game's next moves as bits.
#include "formats/decoder.h"

#define CHUNK_HEADER_BYTES 8
#define STEM_BYTES 34
#define MIN_SAMPLE_BITS 5

static const Fault UNPLAYABLE_MOVE = "a move that can't be played";

// One sample of a chain. The score is as stored: the next one is coded as a difference from it.
typedef struct {
    Position position;
    Move move;
    int16_t score;
    int result;
} ChainEntry;

INLINE unsigned read_big_u16(const uint8_t *bytes) { return (unsigned)bytes[0] << 8 | bytes[1]; }
INLINE int unzigzag(unsigned code) { return (int)(code >> 1) ^ -(int)(code & 1); }

// At least 57 bits from `offset` bits after `bytes`, the first on top. Zeros follow the end.
INLINE uint64_t peek_bits(const uint8_t *bytes, size_t size, size_t offset) {
    size_t first = offset / 8;
    if (UNLIKELY(first + 8 > size)) {
        uint8_t padded[8] = {0};
        memcpy(padded, bytes + first, size - first);
        return __builtin_bswap64(read_u64(padded)) << offset % 8;
    }
    return __builtin_bswap64(read_u64(bytes + first)) << offset % 8;
}

typedef struct {
    uint64_t bits;
    int taken;
} Fields;

// Take an index below `choices`, in as many bits as the largest needs: none for one choice.
INLINE int take_index(Fields *fields, int choices) {
    int width = highest_bit(2 * (unsigned)choices - 1);
    int index = (int)(fields->bits >> 1 >> (63 - width));
    fields->bits <<= width;
    fields->taken += width;
    return index;
}

// Up to four groups of a "more follows" bit and four bits of data, the lowest first. -1 if more.
INLINE int take_score_code(Fields *fields) {
    unsigned top = (unsigned)(fields->bits >> 44), last_groups = ~top & 0x84210;
    if (UNLIKELY(!last_groups))
        return -1;
    int width = 24 - highest_bit(last_groups);
    top &= ~0u << (20 - width);
    fields->taken += width;
    return (int)((top >> 15 & 0xf) | (top >> 6 & 0xf0) | (top << 3 & 0xf00) | (top << 12 & 0xf000));
}

INLINE Move take_promotion(Fields *fields, int from, Bitboard targets) {
    int index = take_index(fields, 4 * count_bits(targets));
    if (index >= 4 * count_bits(targets))
        return NO_MOVE;
    return make_move(from, nth_bit(targets, index / 4), PROMOTION, KNIGHT + index % 4);
}

// A move that can be played unless it takes a king, or NO_MOVE if the bits name none.
INLINE Move take_move(Fields *fields, const Position *p) {
    int piece = take_index(fields, count_bits(p->ours));
    if (UNLIKELY(piece >= count_bits(p->ours)))
        return NO_MOVE;
    int from = nth_bit(p->ours, piece);
    Bitboard targets = destinations(p, from), if_pawn = all_if(pawns(p) & bit(from));
    Bitboard rights = p->castling & p->ours & all_if(kings(p) & bit(from));
    if (UNLIKELY(!(targets | rights)))
        return NO_MOVE;
    if (UNLIKELY(targets & BACK_RANKS & if_pawn))
        return take_promotion(fields, from, targets);

    int steps = count_bits(targets), choices = steps + count_bits(rights);
    int index = take_index(fields, choices);
    if (UNLIKELY(index >= steps)) {
        Move move = index < choices
                        ? make_move(from, nth_bit(rights, index - steps), CASTLING, KNIGHT)
                        : NO_MOVE;
        return can_play(p, move) ? move : NO_MOVE;
    }
    int to = nth_bit(targets, index);
    return make_move(from, to, bit(to) & p->en_passant & if_pawn ? EN_PASSANT : ORDINARY, KNIGHT);
}

// Codes below 12 are 2*type + colour. The rest also encode en passant, castling or Black to move.
static Fault read_board(const uint8_t *stem, Position *p) {
    Bitboard squares = __builtin_bswap64(read_u64(stem));
    if (count_bits(squares) > MAX_PIECES)
        return "more than 32 pieces";
    Planes code = unpack_pieces(squares, stem + 8);
    Bitboard special = code.bit[2] & code.bit[3];
    Bitboard pushed_pawn = special & ~(code.bit[0] | code.bit[1]);     // 12
    Bitboard castling = special & (code.bit[0] ^ code.bit[1]);         // 13 White's, 14 Black's
    Bitboard black_king_to_move = special & code.bit[0] & code.bit[1]; // 15
    Bitboard black =
        (code.bit[0] & ~special) | (special & code.bit[1]) | (pushed_pawn & ~rank_of(24));
    *p = (Position){
        .type = {(code.bit[1] & ~special) | castling | black_king_to_move,
                 (code.bit[2] & ~special) | castling,
                 (code.bit[3] & ~special) | black_king_to_move},
        .castling = castling,
        .en_passant = pushed_pawn & black ? pushed_pawn << 8 : pushed_pawn >> 8,
        .ply = read_big_u16(stem + 28) & 0x3fff,
        .clock = (int)read_big_u16(stem + 30),
    };
    set_sides(p, squares, black, black_king_to_move ? BLACK : WHITE);
    if (pushed_pawn && !(is_one_bit(pushed_pawn) && (pushed_pawn & p->theirs) &&
                         (p->en_passant & en_passant_rank(p->side) & ~squares)))
        return "an en passant pawn that can't just have moved";
    return board_fault(p);
}

static Fault read_stem(const uint8_t *stem, ChainEntry *entry) {
    static const int kinds[] = {ORDINARY, PROMOTION, CASTLING, EN_PASSANT};
    unsigned move = read_big_u16(stem + 24), result = stem[28] >> 6;
    entry->move = make_move(move >> 8 & 63, move >> 2 & 63, kinds[move >> 14], KNIGHT + (move & 3));
    entry->score = (int16_t)unzigzag(read_big_u16(stem + 26));
    entry->result = (unzigzag(result) + 1) * RESULT_DRAW;
    return result > 2 ? "an unknown result" : read_board(stem, &entry->position);
}

// A chain's length is unknown until it is decoded, so this hashes its least possible length.
static bool chain_wanted(const Decoder *d, const uint8_t *stem, size_t available,
                         unsigned further) {
    size_t size = STEM_BYTES + further * MIN_SAMPLE_BITS / 8;
    return !d->options.holdout ||
           in_wanted_part(d, hash_bytes(stem, size < available ? size : available));
}

// Moves `place` to the next chain, or to the byte at fault.
static Fault take_chain(Decoder *d, const uint8_t **place, const uint8_t *end) {
    const uint8_t *stem = *place;
    if (end - stem < STEM_BYTES)
        return "a chain that is cut short";
    ChainEntry first;
    Fault fault = read_stem(stem, &first);
    if (fault)
        return fault;
    ChainEntry entry = first; // a copy whose address stays here, so that it can live in registers
    unsigned further = read_big_u16(stem + 32);
    if (further && !can_play(&entry.position, entry.move))
        return UNPLAYABLE_MOVE;
    size_t size = (size_t)(end - stem), offset = 8 * STEM_BYTES;
    for (bool wanted = chain_wanted(d, stem, size, further);; further--) {
        Label label = {stockfish_score(entry.score), entry.result};
        if (wanted)
            emit(d, &entry.position, entry.move,
                 label_for_stm(d, label, entry.position.side, PERSPECTIVE_STM));
        if (!further)
            break;
        if (UNLIKELY(kings(&entry.position) & entry.position.theirs & bit(destination(entry.move))))
            return "a move that takes a king";
        play(&entry.position, entry.move);
        Fields fields = {peek_bits(stem, size, offset), 0};
        entry.move = take_move(&fields, &entry.position);
        int score_code = take_score_code(&fields);
        if (UNLIKELY(!entry.move || score_code < 0 || offset + fields.taken > 8 * size)) {
            *place = stem + offset / 8;
            return !entry.move ? UNPLAYABLE_MOVE : "a score that is too long or cut short";
        }
        offset += fields.taken;
        entry.score = (int16_t)(unzigzag(score_code) - entry.score);
        entry.result = RESULT_WIN - entry.result;
    }
    *place = stem + (offset + 7) / 8;
    return NULL;
}

// Stockfish's reader ignores a tail that is too short for a chain. Here it must be all zeros.
static bool is_padding(const uint8_t *at, const uint8_t *end) {
    static const uint8_t zeros[STEM_BYTES];
    return end - at < STEM_BYTES && !memcmp(at, zeros, (size_t)(end - at));
}

// Nothing marks where a chain starts, so a fault costs the rest of its chunk. `chain` is moved to
// the first one that is lost, and `place` to the byte at fault.
static Fault take_chains(Decoder *d, const uint8_t **chain, const uint8_t **place,
                         const uint8_t *end) {
    for (*place = *chain; !is_padding(*chain, end); *chain = *place) {
        DecodeReport before = d->report;
        Fault fault = take_chain(d, place, end);
        if (fault) {
            roll_back(d, before);
            return fault;
        }
    }
    return NULL;
}

static bool starts_chunk(const uint8_t *at, const uint8_t *end) {
    return end - at >= CHUNK_HEADER_BYTES && !memcmp(at, "BINP", 4);
}

static const uint8_t *find_chunk(const uint8_t *at, const uint8_t *end) {
    while (at < end && !starts_chunk(at, end))
        at++;
    return at;
}

// Sets `next` to the byte after the chunk. Returns whether to go on decoding.
static bool take_chunk(Decoder *d, const uint8_t *chunk, const uint8_t **next) {
    const uint8_t *chain = chunk + CHUNK_HEADER_BYTES, *place;
    bool is_whole = read_u32(chunk + 4) <= (size_t)(d->end - chain);
    *next = is_whole ? chain + read_u32(chunk + 4) : find_chunk(chain, d->end);
    Fault fault = take_chains(d, &chain, &place, *next);
    size_t lost = (size_t)(*next - chain);
    if (!is_whole)
        return skip_bad(d, "a chunk that is cut short", chunk, lost);
    return !fault || skip_bad(d, fault, place, lost);
}

void decode_binpack(Decoder *d) {
    for (const uint8_t *chunk = d->start, *next; chunk < d->end; chunk = next) {
        if (starts_chunk(chunk, d->end)) {
            if (!take_chunk(d, chunk, &next))
                return;
        } else {
            next = find_chunk(chunk, d->end);
            if (!skip_bad(d, "no BINP where a chunk should start", chunk, (size_t)(next - chunk)))
                return;
        }
    }
}
