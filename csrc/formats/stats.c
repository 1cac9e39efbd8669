// Counting what positions hold.
#include "formats/decoder.h"

#define UNKNOWN_OUTCOME 3
#define SCORE_STEP 10
#define SCORE_OFFSET 10240

void stoker_tally(const ChessPosition *positions, size_t count, Tally *tally) {
    for (const ChessPosition *full = positions; full < positions + count; full++) {
        Label label = stm_label_of(full);
        int outcome = label.result == NO_RESULT ? UNKNOWN_OUTCOME : outcome_of(label.result);
        tally->outcomes[full->black_to_move][outcome]++;
        tally->pieces[count_bits(full->occupied)]++;
        if (is_unscored(label.score))
            tally->without_score++;
        else if (abs(label.score) > LARGEST_PLAIN_SCORE)
            tally->mates[label.score > 0]++;
        else
            tally->scores[outcome][(label.score + SCORE_OFFSET) / SCORE_STEP]++;
    }
}

size_t stoker_sample_hashes(const ChessPosition *positions, size_t count, uint64_t limit,
                            uint64_t *hashes) {
    size_t kept = 0;
    for (const ChessPosition *full = positions; full < positions + count; full++) {
        Position position = board_of(full);
        ChessSample sample;
        write_sample(&sample, &position, (Label){0, 0});
        hashes[kept] = hash_bytes((const uint8_t *)&sample, offsetof(ChessSample, score));
        kept += hashes[kept] <= limit;
    }
    return kept;
}
