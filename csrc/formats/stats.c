// Histograms of positions, and hashes for counting duplicates.
#include "formats/decoder.h"

#define UNKNOWN_OUTCOME 3
#define SCORE_STEP 10
#define SCORE_OFFSET 10240

void stoker_add_to_histograms(const ChessPosition *positions, size_t count,
                              Histograms *histograms) {
    for (const ChessPosition *full = positions; full < positions + count; full++) {
        Label label = stm_label_of(full);
        int outcome = label.result == NO_RESULT ? UNKNOWN_OUTCOME : outcome_of(label.result);
        histograms->outcomes[full->black_to_move][outcome]++;
        histograms->pieces[count_bits(full->occupied)]++;
        if (is_unscored(label.score))
            histograms->without_score++;
        else if (abs(label.score) > MAX_NON_MATE_SCORE)
            histograms->mates[label.score > 0]++;
        else
            histograms->scores[outcome][(label.score + SCORE_OFFSET) / SCORE_STEP]++;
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
