// Evaluate an exported net as an engine would: FENs on standard input, centipawns out.
//
//     cc -O2 -DHIDDEN=256 examples/evaluate_net.c -o evaluate_net
//     echo "4k3/8/8/8/8/8/8/3QK3 w" | ./evaluate_net runs/first/quantised.bin
//
// Set the constants below to those in the JSON file beside the net, SCALE included. For buckets:
//
//     -DOUTPUT_BUCKETS=8 -DMIRROR=1 -DKING_BUCKETS=4 -DKING_TABLE=0,0,1,1,2,2,2,2,3,...
//
// docs/nnue-export.md has the arithmetic.

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifndef HIDDEN
#define HIDDEN 256
#endif
#ifndef ACTIVATION
#define ACTIVATION SCRELU
#endif
#ifndef MIRROR
#define MIRROR 0
#endif
#ifndef KING_BUCKETS // with KING_TABLE, such as 0,0,1,1,2,2,...
#define KING_BUCKETS 1
#define KING_TABLE 0
#endif
#ifndef OUTPUT_BUCKETS
#define OUTPUT_BUCKETS 1
#endif
#ifndef PAIRWISE
#define PAIRWISE 0
#endif
#ifndef WIDTHS // of the further layers and then of the output, such as 16,32,1
#define WIDTHS 1
#endif
#ifndef QA
#define QA 255
#endif
#ifndef QB
#define QB 64
#endif
#ifndef QC
#define QC 1024
#endif
#ifndef SCALE
#define SCALE 400
#endif

enum { SCRELU, CRELU, RELU, SQRELU };
enum { WHITE, BLACK };
enum { KING = 5, FEATURES = 768, MAX_PIECES = 32, MAX_WIDTH = 8192, MAX_DENSE_VALUES = 1 << 22 };

static const int king_table[MIRROR ? 32 : 64] = {KING_TABLE};
static const int widths[] = {PAIRWISE ? HIDDEN : 2 * HIDDEN, WIDTHS};
static const int dense_layers = sizeof widths / sizeof *widths - 1;
static const bool clipped = ACTIVATION == SCRELU || ACTIVATION == CRELU;
static const bool squared = ACTIVATION == SCRELU || ACTIVATION == SQRELU;

// The file is this struct, little-endian. Each dense layer is its weights, then its biases.
static struct {
    int16_t input_weight[KING_BUCKETS * FEATURES][HIDDEN];
    int16_t input_bias[HIDDEN];
    int16_t dense[MAX_DENSE_VALUES];
} net;

typedef struct {
    int colour, type, square;
} Piece;

typedef struct {
    Piece pieces[MAX_PIECES];
    int count, king[2], turn;
} Position;

static bool load_net(const char *path) {
    size_t size = sizeof net.input_weight + sizeof net.input_bias;
    for (int layer = 0; layer < dense_layers; layer++)
        size += sizeof(int16_t) * OUTPUT_BUCKETS * widths[layer + 1] * (widths[layer] + 1);
    FILE *file = fopen(path, "rb");
    if (!file)
        return false;
    size_t found = fread(&net, 1, sizeof net, file);
    fclose(file);
    return size <= found && found < size + 64; // the rest is padding
}

// An engine doesn't start afresh for each position: it adds and subtracts the rows that a move
// changes, and comes back here only when a king changes its bucket or its half of the board.
static void accumulate(const Position *position, int perspective, int16_t *accumulator) {
    int flip = perspective == WHITE ? 0 : 56;
    if (MIRROR && position->king[perspective] % 8 > 3)
        flip ^= 7;
    int king = position->king[perspective] ^ flip;
    int bucket = king_table[MIRROR ? 4 * (king / 8) + king % 8 : king];

    memcpy(accumulator, net.input_bias, sizeof net.input_bias);
    for (int i = 0; i < position->count; i++) {
        Piece piece = position->pieces[i];
        int feature = 384 * (piece.colour != perspective) + 64 * piece.type + (piece.square ^ flip);
        for (int j = 0; j < HIDDEN; j++)
            accumulator[j] += net.input_weight[FEATURES * bucket + feature][j];
    }
}

static int32_t clamp(int32_t value, int32_t one) {
    return value < 0 ? 0 : clipped && value > one ? one : value;
}

static int32_t multiply(int64_t left, int64_t right, int32_t one) {
    return (left * right + one / 2) / one;
}

static int32_t activate(int32_t value, int32_t one) {
    int32_t clamped = clamp(value, one);
    return squared ? multiply(clamped, clamped, one) : clamped;
}

// stoker has checked that this product of a clipped activation fits 16 bits, for vector code.
static int64_t times_weight(int32_t activation, int16_t weight) {
    return clipped ? (int16_t)(activation * weight) : (int64_t)activation * weight;
}

static int output_layer_head(int16_t accumulators[2][HIDDEN], int head) {
    const int16_t *weight = net.dense + head * widths[0];
    int64_t sum = 0;
    for (int side = 0; side < 2; side++) {
        const int16_t *values = accumulators[side];
        for (int j = 0; j < widths[0] / 2; j++, weight++) {
            if (PAIRWISE)
                sum += times_weight(activate(values[j], QA), *weight) *
                       activate(values[j + HIDDEN / 2], QA);
            else
                sum += times_weight(clamp(values[j], QA), *weight) *
                       (squared ? clamp(values[j], QA) : 1);
        }
    }
    if (squared || PAIRWISE)
        sum /= QA;
    return (sum + net.dense[OUTPUT_BUCKETS * widths[0] + head]) * SCALE / (QA * QB);
}

static int deep_head(int16_t accumulators[2][HIDDEN], int head) {
    static int32_t inputs[MAX_WIDTH], outputs[MAX_WIDTH];
    for (int i = 0; i < widths[0]; i++) {
        const int16_t *value = &accumulators[i / (widths[0] / 2)][i % (widths[0] / 2)];
        inputs[i] = activate(*value, QA);
        if (PAIRWISE)
            inputs[i] = multiply(inputs[i], activate(value[HIDDEN / 2], QA), QA);
    }
    const int16_t *weights = net.dense;
    for (int layer = 0; layer < dense_layers; layer++) {
        int in = widths[layer], out = widths[layer + 1];
        const int16_t *biases = weights + OUTPUT_BUCKETS * out * in;
        for (int j = 0; j < out; j++) {
            int64_t sum = 0;
            for (int i = 0; i < in; i++)
                sum += (int64_t)inputs[i] * weights[(head * out + j) * in + i];
            outputs[j] = sum / (layer == 0 ? QA : QC) + biases[head * out + j];
        }
        for (int j = 0; j < out; j++)
            inputs[j] = activate(outputs[j], QC);
        weights = biases + OUTPUT_BUCKETS * out;
    }
    return (int64_t)outputs[0] * SCALE / QC;
}

static int evaluate(const Position *position) {
    int16_t accumulators[2][HIDDEN];
    accumulate(position, position->turn, accumulators[0]);
    accumulate(position, !position->turn, accumulators[1]);
    int head = (position->count - 2) / ((MAX_PIECES + OUTPUT_BUCKETS - 1) / OUTPUT_BUCKETS);
    return dense_layers == 1 ? output_layer_head(accumulators, head)
                             : deep_head(accumulators, head);
}

static bool parse_fen(const char *fen, Position *position) {
    static const char letters[] = "PNBRQKpnbrqk";
    *position = (Position){.king = {-1, -1}};
    int seen = 0; // squares so far, from a8
    for (; *fen && *fen != ' '; fen++) {
        const char *letter = strchr(letters, *fen);
        if (*fen >= '1' && *fen <= '8') {
            seen += *fen - '0';
        } else if (letter && seen < 64 && position->count < MAX_PIECES) {
            Piece piece = {(letter - letters) / 6, (letter - letters) % 6, seen++ ^ 56};
            position->pieces[position->count++] = piece;
            if (piece.type == KING)
                position->king[piece.colour] = piece.square;
        } else if (*fen != '/') {
            return false;
        }
    }
    if (!*fen || (fen[1] != 'w' && fen[1] != 'b'))
        return false;
    position->turn = fen[1] == 'b';
    return seen == 64 && position->king[WHITE] >= 0 && position->king[BLACK] >= 0;
}

int main(int argc, char **argv) {
    if (argc != 2 || !load_net(argv[1])) {
        fprintf(stderr, "Give the path of a net with the layout that this was compiled for.\n");
        return 1;
    }
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        Position position;
        if (!parse_fen(line, &position)) {
            fprintf(stderr, "Expected a FEN, found: %s", line);
            return 1;
        }
        printf("%d\n", evaluate(&position));
    }
    return 0;
}
