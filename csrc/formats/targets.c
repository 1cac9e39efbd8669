// The training target of a sample: a blend of its game's result and its score.
#include "formats/decoder.h"

INLINE float target_of(const ChessSample *sample, const float *expected_results, float wdl) {
    float expected = expected_results[sample->score - NO_SCORE];
    float result = (float)sample->result / RESULT_WIN;
    if (UNLIKELY(is_unscored(sample->score) || sample->result == NO_RESULT))
        return sample->result == NO_RESULT ? expected : result;
    // Separate statements are never fused, so every build gives the same bits.
    float from_result = wdl * result, from_score = (1 - wdl) * expected;
    return from_result + from_score;
}

void stoker_fill_targets(const ChessSample *samples, size_t count, const float *expected_results,
                         float wdl, float *targets) {
    for (size_t i = 0; i < count; i++)
        targets[i] = target_of(&samples[i], expected_results, wdl);
}
