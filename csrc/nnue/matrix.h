// Products of the small matrices of dense layers.
#pragma once

#include "nnue/block.h"

// Element [i][j] is at `start[i * row_step + j * column_step]`.
typedef struct {
    const float *start;
    size_t row_step, column_step;
} Matrix;

// sum [rows][columns] = start + left [rows][depth] x right [depth][columns]. It works in whole
// groups of rows and strips of columns, so every matrix but `left` must be padded to both, and
// only `left` may have a column step other than 1.
typedef struct {
    int rows, depth, columns;
    Matrix start, left, right;
    float *sum;
    size_t sum_step;
} Product;

INLINE void multiply_patch(Product p, int row, int column) {
    Floats sums[ROW_GROUP][STRIP_VECTORS];
    UNROLLED for (int i = 0; i < ROW_GROUP; i++) UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        sums[i][v] =
            p.start.start ? load(p.start.start + (row + i) * p.start.row_step + column + v * LANES)
                          : broadcast(0);
    const float *left = p.left.start + row * p.left.row_step, *right = p.right.start + column;
    for (int k = 0; k < p.depth; k++, left += p.left.column_step, right += p.right.row_step)
        UNROLLED for (int i = 0; i < ROW_GROUP; i++) UNROLLED for (int v = 0; v < STRIP_VECTORS;
                                                                   v++) sums[i][v] =
            multiply_add(broadcast(left[i * p.left.row_step]), load(right + v * LANES), sums[i][v]);
    UNROLLED for (int i = 0; i < ROW_GROUP; i++) UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        store(p.sum + (row + i) * p.sum_step + column + v * LANES, sums[i][v]);
}

INLINE void multiply(Product p) {
    for (int column = 0; column < p.columns; column += STRIP)
        for (int row = 0; row < p.rows; row += ROW_GROUP)
            multiply_patch(p, row, column);
}
