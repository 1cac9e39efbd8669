// The phases of a step, as numbered tasks that threads take in turn.
#include "nnue/features_768.h"
#include "nnue/int16/adamw.h"

static int take_number(int *next) { return __atomic_fetch_add(next, 1, __ATOMIC_RELAXED); }

// Of the parameters outside the tables: the bias, the first dense layer's tiles, and the rest.
static int other_task_count(const Workspace *space) {
    return 1 + space->tiles + dense_count(&space->step);
}

static int task_count(const Workspace *space) {
    switch (space->kernel->phase) {
    case PHASE_PREPARE:
    case PHASE_UNPACK_LAYERS:
        return other_task_count(space);
    case PHASE_FORWARD:
        return groups_of(space->task_blocks, space->blocks);
    case PHASE_LIST_SETS:
        return space->set_capacity ? space->spans : 0;
    case PHASE_BACKWARD:
        return space->tiles * space->copies;
    case PHASE_MERGE:
        return space->copies > 1 ? space->tiles * space->copies : 0;
    case PHASE_UPDATE:
        return parameter_task_count(space->kernel) + table_task_count(space->kernel);
    default:
        return table_task_count(space->kernel);
    }
}

static void prepare(StokerInt16Step *kernel, const Workspace *space, int task) {
    if (task == 0) {
        if (uses_kings(&space->step)) // else all blocks use the same rows, in any order
            sort_positions(&space->step, 0, space->step.size, space->unsorted, space->order);
        memset(kernel->is_used, 0, space->rows);
        kernel->is_used[zero_row(&space->step)] = kernel->is_used[bias_row(&space->step)] = true;
        pack_bias(kernel, space);
    } else if (task <= space->tiles) {
        pack_first_layer(space, task - 1);
    } else if (is_deep(&space->step)) {
        pack_dense(space, task - 1 - space->tiles);
    }
}

static void unpack_layers(const Workspace *space, int task) {
    if (task == 0)
        unpack_bias(space);
    else if (task <= space->tiles)
        unpack_first_layer(space, task - 1);
    else
        unpack_dense(space, task - 1 - space->tiles);
}

static void run_task(StokerInt16Step *kernel, const Workspace *space, int task) {
    switch (kernel->phase) {
    case PHASE_PACK:
        pack_tables(kernel, space, task);
        break;
    case PHASE_PREPARE:
        prepare(kernel, space, task);
        break;
    case PHASE_FORWARD:
        forward_blocks(space, task * space->task_blocks,
                       at_most((task + 1) * space->task_blocks, space->blocks));
        break;
    case PHASE_LIST_SETS:
        list_sets_by_row(space, task);
        break;
    case PHASE_BACKWARD:
        backward_int16_tile(space, task / space->copies, task % space->copies);
        break;
    case PHASE_MERGE:
        merge_copies(space, task / space->copies, task % space->copies);
        break;
    case PHASE_UNPACK_LAYERS:
        unpack_layers(space, task);
        break;
    case PHASE_UNPACK_TABLES:
        unpack_tables(space, task);
        break;
    case PHASE_UPDATE:
        if (task < parameter_task_count(kernel))
            update_parameter(kernel, task);
        else
            update_tables(kernel, space, task - parameter_task_count(kernel));
    }
}

void stoker_int16_place_rows(StokerInt16Step *kernel) {
    const Workspace space = int16_workspace_of(kernel, 0);
    const uint8_t *is_used = kernel->is_used;
    int count = 0;
    for (int row = 0; row < space.rows; row++) {
        space.places[row] = count;
        count += is_used[row];
    }
    kernel->used_count = count;
    kernel->output_sums = space.output_sums;
    kernel->output_sum_count = output_sum_count(&space);
    kernel->sums = (int32_t *)space.gradients;
    kernel->sum_count = (size_t)space.tiles * count * TILE_COLUMNS;
}

void stoker_int16_begin(StokerInt16Step *kernel, StokerPhase phase) {
    kernel->phase = phase;
    kernel->next_thread = kernel->next_task = 0;
    if (phase == PHASE_PACK || phase == PHASE_UPDATE)
        kernel->largest_piece = kernel->largest_in_sets = 0;
}

// Products also work on their padding. That reaches no result, but subnormal floats there are slow.
static void clear_for_forward(const Workspace *space) {
    const StokerStep *step = &space->step;
    memset(space->cursors, 0, first_set_row(step) * sizeof *space->cursors);
    for (int depth = 1; depth < step->depth; depth++) {
        memset(space->dense.activations[depth], 0, head_batch_bytes(step->dense[depth].inputs));
        memset(space->dense.sums[depth], 0, head_batch_bytes(step->dense[depth].outputs));
    }
}

void stoker_int16_work(void *argument) {
    StokerInt16Step *kernel = argument;
    const int thread = take_number(&kernel->next_thread);
    if (thread >= kernel->step.threads)
        return;
    const Workspace space = int16_workspace_of(kernel, thread);
    if (kernel->phase == PHASE_FORWARD)
        clear_for_forward(&space);
    const int count = task_count(&space);
    for (int task; (task = take_number(&kernel->next_task)) < count;)
        run_task(kernel, &space, task);
}

int stoker_int16_summarise(StokerInt16Step *kernel, double *loss_sum) {
    const Workspace space = int16_workspace_of(kernel, 0);
    StokerSummary *summary = &kernel->summary;
    *summary = (StokerSummary){.positions = kernel->step.size};
    *loss_sum = 0;
    for (int number = 0; number < space.blocks; number++) {
        const BlockResult *result = &space.results[number];
        if (result->invalid >= 0)
            return result->invalid;
        *loss_sum += result->block.loss_sum;
        summary->most_terms += result->most_terms;
        for (int head = 0; head < kernel->step.heads; head++)
            if (result->largest_norm[head] > summary->largest_norm[head])
                summary->largest_norm[head] = result->largest_norm[head];
    }
    return -1;
}
