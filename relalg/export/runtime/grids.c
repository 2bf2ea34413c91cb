/* The spatial hash. See relalg/spatial/grids.py. */
#include "joins.h"

#include <string.h>

int read_cells(store *s, const index_info *info, index_state *v) {
    if (read_counter(s, info->seen, SEEN_CULPRIT) != INT32_MAX)
        return FAIL(DATA_ERROR, ROW_COVERS_TOO_MUCH, .index = info->name,
                    .table = s->module->tables.at[info->side.table].name,
                    .row = read_counter(s, info->seen, SEEN_CULPRIT), .most = MOST_CELLS);
    int64_t held = members(s, info->side.table, info->side.set) - v->escaped;
    bool has_spans = info->grid->is_range && held;
    double largest = 1;
    float cells;
    memcpy(&cells, s->globals[info->seen].data + 8 * SEEN_CELLS, sizeof cells);
    v->grid.cells = cells, v->grid.is_even = true;
    for (int axis = 0; axis < info->grid->axes; axis++) {
        int first = SLOTS_PER_AXIS * axis;
        v->grid.low[axis] = read_counter(s, info->seen, SEEN_LOW + first);
        v->grid.high[axis] = read_counter(s, info->seen, SEEN_HIGH + first);
        v->grid.spans[axis] = has_spans ? read_counter(s, info->seen, SEEN_MOST_SPAN + first) : 0;
        v->grid.is_even &= !has_spans || read_counter(s, info->seen, SEEN_LEAST_SPAN + first) ==
                                             v->grid.spans[axis];
        largest *= v->grid.spans[axis] + 1;
    }
    v->grid.is_corner = !has_spans || (largest <= GRID_MOST_FOR_CORNERS &&
                                       largest * held <= GRID_SPREAD * v->grid.cells);
    return OK;
}

/* Find the bins that a plan would have, and say whether it suits the rows. */
static bool measure(const store *s, const index_info *info, const plan_info *plan, index_state *v) {
    int axes = info->grid->axes;
    int64_t held = members(s, info->side.table, info->side.set) - v->escaped, high[MOST_AXES];
    if (plan->is_corner && !v->grid.is_corner) return false;
    v->count = plan->is_corner ? held : (int64_t)v->grid.cells;
    if (!plan->is_dense) {
        v->grid.bins = info->grid->bins ? info->grid->bins
                                        : 1 << least(bit_length(v->count), GRID_MOST_BIN_BITS);
        return true;
    }
    v->grid.has_margin = true;
    for (int axis = 0; axis < axes; axis++) {
        high[axis] =
            least(v->grid.high[axis] + (plan->is_corner ? 0 : v->grid.spans[axis]), INT32_MAX);
        v->grid.has_margin &=
            v->grid.low[axis] - GRID_MARGIN >= INT32_MIN && high[axis] + GRID_MARGIN <= INT32_MAX;
    }
    int margin = v->grid.has_margin ? GRID_MARGIN : 0;
    double bins = 1;
    for (int axis = 0; axis < axes; axis++) {
        v->grid.origin[axis] = v->grid.low[axis] - margin;
        bins *= v->grid.sizes[axis] = high[axis] + margin - v->grid.origin[axis] + 1;
    }
    int64_t most_bins = GRID_BINS_PER_ENTRY * v->count + GRID_SPARE_BINS;
    if (!held || bins > least(most_bins, 1 << GRID_MOST_BIN_BITS)) return false;
    v->grid.bins = (int64_t)bins;
    return true;
}

static arguments box_of(const index_state *v) {
    arguments box = {.bins = v->grid.bins, .shift = least(33 - bit_length(v->grid.bins), 31)};
    memcpy(box.origin, v->grid.origin, sizeof box.origin);
    memcpy(box.sizes, v->grid.sizes, sizeof box.sizes);
    memcpy(box.spans, v->grid.spans, sizeof box.spans);
    return box;
}

static int build(store *s, const index_info *info, const plan_info *plan, index_state *v) {
    int64_t count = members(s, info->side.table, info->side.set);
    arguments box = box_of(v);
    if (v->count > most_items(GRID_ENTRY_BYTES))
        return FAIL(DATA_ERROR, TOO_MANY_CELLS, .index = info->name, .count = (double)v->count);
    if (plan->is_corner) {
        TRY(reserve(s, info->grid->corners, count));
        TRY(run_items(s, plan->first, count, &box));
        TRY(group(s, &info->sorter, count, v->grid.bins));
    } else {
        TRY(clear_counts(s, info->sorter.counts, v->grid.bins + 1));
        TRY(run_items(s, plan->first, count, &box));
        v->count = accumulate(s, info->sorter.counts, v->grid.bins + 1);
    }
    TRY(reserve(s, plan->entries, v->count));
    return run_items(s, plan->second, plan->is_corner ? v->count : count, &box);
}

/* Whether each row's range is just the cells around its point. */
static int is_centred(store *s, const strategy_info *strategy, const index_state *target,
                      const index_state *query, int axes, bool *found) {
    *found = !target->escaped && !query->escaped && query->grid.is_even;
    for (int axis = 0; axis < axes; axis++) *found &= query->grid.spans[axis] == 2;
    if (!*found) return OK;
    reset(s, strategy->differs);
    TRY(RUN_ITEMS(s, strategy->compare, target->count, .offsets = {1, 1, 1}));
    *found = !read_counter(s, strategy->differs, 0);
    return OK;
}

/* The length of a line of three cells, and the steps to the query's own line and those after it. */
static arguments later_lines(const index_state *v, int axes) {
    int64_t line = v->grid.sizes[axes - 1], sheet = axes == 3 ? line * v->grid.sizes[1] : 0;
    arguments walk = {.length = 3, .steps = {0, line, sheet - line, sheet, sheet + line}};
    for (int i = 0; i < MOST_LINES; i++) walk.steps[i]--; /* a line starts one cell back */
    return walk;
}

int grid_pass(store *s, const join_info *j, pass *found, const strategy_info **taken) {
    const index_info *info = &s->module->indexes.at[j->indexes[!j->role]];
    index_state *v = &s->indexes[j->indexes[!j->role]];
    const index_state *query = &s->indexes[j->indexes[j->role]];
    int axes = info->grid->axes;
    EACH(strategy, j->strategies) {
        const plan_info *plan = &info->grid->plans.at[strategy->plan];
        index_state trial = *v;
        bool is_shell = strategy->compare != NONE && plan->is_dense;
        bool suits = measure(s, info, plan, &trial) && trial.grid.bins >= strategy->least_bins &&
                     (!is_shell || trial.grid.has_margin);
        for (int axis = 0; axis < axes && strategy->is_packed; axis++)
            suits &= trial.grid.spans[axis] + query->grid.spans[axis] <= 2;
        if (suits && strategy->compare != NONE)
            TRY(is_centred(s, strategy, &trial, query, axes, &suits));
        if (!suits) continue;
        if (!v->built || v->grid.plan != strategy->plan) {
            *v = trial, v->built = 0;
            TRY(build(s, info, plan, v));
            v->built = now(s), v->grid.plan = strategy->plan;
        }
        *taken = strategy;
        found->walk = is_shell ? later_lines(v, axes) : box_of(v);
        break; /* the last one suits any rows */
    }
    return OK;
}
