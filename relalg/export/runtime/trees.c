/* The bounding volume hierarchy. See relalg/spatial/trees.py and hilbert.py. */
#include "joins.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static uint64_t word_of(double x, int size) {
    uint64_t word = 0;
    float narrow = (float)x;
    memcpy(&word, size == 4 ? (void *)&narrow : (void *)&x, size);
    return word;
}

/* A centre and a scale that put most of the samples within 1 of zero. */
static void find_frame(const store *s, const tree_info *tree, int64_t count, arguments *frame) {
    int buffer = tree->samples.at[0], finite = 0;
    double halves[MOST_AXES][TREE_SAMPLES], widest = 0;
    for (int64_t i = 0; i < count; i++) {
        const char *sample = s->buffers[buffer].data + i * s->module->buffers.at[buffer].stride;
        bool is_finite = true;
        for (int axis = 0; axis < tree->axes; axis++) {
            double x = tree->real_size == 4 ? ((const float *)sample)[axis]
                                            : ((const double *)sample)[axis];
            halves[axis][finite] = x / 2, is_finite &= isfinite(x) != 0;
        }
        finite += is_finite;
    }
    for (int axis = 0; axis < tree->axes; axis++) {
        qsort(halves[axis], finite, sizeof(double), ascending);
        double low = finite ? halves[axis][finite / HILBERT_OUTLIERS] : 0;
        double high = finite ? halves[axis][finite - 1 - finite / HILBERT_OUTLIERS] : 0;
        frame->centre[axis] = word_of(low + high, tree->real_size),
        widest = fmax(widest, high - low);
    }
    double scale = fmin(fmax(HILBERT_FILL / widest, HILBERT_LEAST_SCALE), HILBERT_MOST_SCALE);
    frame->scale = word_of(finite ? scale : 1, tree->real_size);
}

static int measure_wear(store *s, const tree_info *tree, int64_t leaves, double *wear) {
    float sum;
    reset(s, tree->wear_counter);
    TRY(RUN_ITEMS(s, tree->wear, leaves, .count = leaves));
    memcpy(&sum, s->globals[tree->wear_counter].data + 8 * WEAR_SUM, sizeof sum);
    *wear = read_counter(s, tree->wear_counter, WEAR_ESCAPED) ? INFINITY : sum;
    return OK;
}

static int sort_leaves(store *s, const index_info *info, index_state *v) {
    const tree_info *tree = info->tree;
    int64_t count = members(s, info->side.table, info->side.set),
            samples = least(count, TREE_SAMPLES);
    int64_t bits = least(bit_length(count) + 1, TREE_MOST_BIN_BITS);
    arguments frame = {.shift = HILBERT_WORD - bits};
    TRY(reserve(s, tree->samples, samples));
    TRY(RUN_ITEMS(s, tree->sample, samples, .step = count / samples, .count = count));
    find_frame(s, tree, samples, &frame);
    TRY(reserve(s, tree->codes, count));
    TRY(run_items(s, tree->encode, count, &frame));
    TRY(sort(s, &info->sorter, count, 1 << bits, &v->count));
    TRY(reserve(s, tree->leaves, v->count));
    TRY(run_items(s, tree->keep_order, v->count, NULL));
    return measure_wear(s, tree, v->count, &v->tree.fresh_wear);
}

/* The order is kept until its rows change, or its neighbours have drifted too far apart. */
int order_tree(store *s, int which) {
    const index_info *info = &s->module->indexes.at[which];
    const side_info *side = &info->side;
    index_state *v = &s->indexes[which];
    if (v->tree.ordered > v->refreshed) return OK;
    double wear = INFINITY;
    if (v->tree.sorted > s->tables[side->table].resized &&
        (side->set == NONE || v->tree.sorted > s->sets[side->set].chosen) &&
        v->count == members(s, side->table, side->set) - v->escaped)
        TRY(measure_wear(s, info->tree, v->count, &wear));
    if (wear > TREE_WEAR_FACTOR * v->tree.fresh_wear + TREE_WEAR_SLACK) {
        v->tree.sorted = 0;
        TRY(sort_leaves(s, info, v));
        v->tree.sorted = now(s);
    }
    v->tree.ordered = now(s);
    return OK;
}

static int64_t nodes_at(const index_state *v, int64_t level) {
    return (v->count + (INT64_C(1) << 2 * level) - 1) >> 2 * level;
}

int tree_pass(store *s, int which, pass *found) {
    const tree_info *tree = s->module->indexes.at[which].tree;
    index_state *v = &s->indexes[which];
    TRY(order_tree(s, which));
    int64_t depth = (bit_length(most(v->count - 1, 0)) + 1) / 2, nodes = 0;
    for (int64_t level = 0; level <= depth; level++) nodes += nodes_at(v, level);
    if (!v->built) {
        TRY(reserve(s, tree->nodes, nodes));
        for (int64_t level = 0; level <= depth; level++)
            TRY(RUN_ITEMS(s, level ? tree->fit : tree->fit_leaves, nodes_at(v, level),
                          .level = level, .depth = depth, .count = v->count));
        v->built = now(s);
    }
    found->walk = (arguments){.end = nodes, .depth = depth};
    return OK;
}
