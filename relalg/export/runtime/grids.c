/* The spatial hash. See relalg/joins/grids.py. */
#include "joins.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_FOR_CORNERS = 64, SPREAD = 4 };
enum { CULPRIT = 1, CELLS, LOW, HIGH, LEAST_SPAN, MOST_SPAN }; /* the last four, for each axis */

int read_cells(store *s, const survey_info *info, survey *v) {
    if (tallied(s, info->seen, CULPRIT) != INT32_MAX)
        return fail(DATA_ERROR,
                    "%s gives %s[%" PRId32 "] over %d cells. Make the cells larger, or have such "
                    "rows tested against all others: SpatialHash(cells, huge=lambda row: ...)",
                    info->name, s->module->tables.at[info->side.table].name,
                    tallied(s, info->seen, CULPRIT), info->grid->most_cells);
    int64_t held = members(s, info->side.table, info->side.set) - v->escaped;
    bool has_spans = info->grid->is_range && held;
    double largest = 1;
    float cells;
    memcpy(&cells, s->globals[info->seen].data + 8 * CELLS, sizeof cells);
    v->grid.cells = cells, v->grid.is_even = true;
    for (int axis = 0; axis < info->grid->axes; axis++) {
        v->grid.low[axis] = tallied(s, info->seen, LOW + 4 * axis);
        v->grid.high[axis] = tallied(s, info->seen, HIGH + 4 * axis);
        v->grid.spans[axis] = has_spans ? tallied(s, info->seen, MOST_SPAN + 4 * axis) : 0;
        v->grid.is_even &=
            !has_spans || tallied(s, info->seen, LEAST_SPAN + 4 * axis) == v->grid.spans[axis];
        largest *= v->grid.spans[axis] + 1;
    }
    v->grid.is_corner =
        !has_spans || (largest <= MOST_FOR_CORNERS && largest * held <= SPREAD * v->grid.cells);
    return OK;
}

/* Find the bins that a plan would have, and say whether it suits the rows. */
static bool measure(const store *s, const survey_info *info, const plan_info *plan, survey *v) {
    int axes = info->grid->axes;
    int64_t held = members(s, info->side.table, info->side.set) - v->escaped, high[AXES];
    if (plan->is_corner && !v->grid.is_corner) return false;
    v->count = plan->is_corner ? held : (int64_t)v->grid.cells;
    if (!plan->is_dense) {
        v->grid.bins = info->grid->bins ? info->grid->bins : 1 << least(bit_length(v->count), 30);
        v->grid.box[0] = v->grid.bins;
        return true;
    }
    v->grid.has_margin = true;
    for (int axis = 0; axis < axes; axis++) {
        high[axis] =
            least(v->grid.high[axis] + (plan->is_corner ? 0 : v->grid.spans[axis]), INT32_MAX);
        v->grid.has_margin &= v->grid.low[axis] > INT32_MIN && high[axis] < INT32_MAX;
    }
    double bins = 1;
    for (int axis = 0; axis < axes; axis++) {
        v->grid.box[axis] = v->grid.low[axis] - v->grid.has_margin;
        bins *= v->grid.box[axes + axis] = high[axis] + v->grid.has_margin - v->grid.box[axis] + 1;
    }
    if (!held || bins > least(12 * v->count + 4096, 1 << 30)) return false;
    v->grid.bins = (int64_t)bins;
    return true;
}

static int build(store *s, const survey_info *info, const plan_info *plan, survey *v) {
    int64_t count = members(s, info->side.table, info->side.set);
    const uint64_t *box = (const uint64_t *)v->grid.box;
    if (v->count > most_items(64))
        return fail(DATA_ERROR,
                    "the rows of %s cover %.3g cells in all, which is more than memory holds. "
                    "Make the cells larger, or use a BVH",
                    info->name, (double)v->count);
    if (plan->is_corner) {
        TRY(reserve(s, info->grid->corners, count));
        TRY(run_items(s, plan->first, count, box));
        TRY(group(s, &info->sorter, count, v->grid.bins));
    } else {
        TRY(clear_counts(s, info->sorter.counts, v->grid.bins + 1));
        TRY(run_items(s, plan->first, count, box));
        v->count = accumulate(s, info->sorter.counts, v->grid.bins + 1);
    }
    TRY(reserve(s, plan->entries, v->count));
    return run_items(s, plan->second, plan->is_corner ? v->count : count, box);
}

/* Whether each row's range is just the cells around its point. */
static int is_centred(store *s, const route_info *route, const survey *target, const survey *query,
                      int axes, bool *found) {
    *found = !target->escaped && !query->escaped && query->grid.is_even && target->grid.has_margin;
    for (int axis = 0; axis < axes; axis++) *found &= query->grid.spans[axis] == 2;
    if (!*found) return OK;
    reset(s, route->differs);
    TRY(RUN_ITEMS(s, route->compare, target->count, 1, 1, 1));
    *found = !tallied(s, route->differs, 0);
    return OK;
}

/* The length of a line of three cells, and the steps to the query's own line and those after it. */
static void find_lines(const survey *v, int axes, uint64_t *numbers) {
    int64_t line = v->grid.box[2 * axes - 1], sheet = axes == 3 ? line * v->grid.box[4] : 0;
    int64_t starts[] = {0, line, sheet - line, sheet, sheet + line};
    numbers[0] = 3;
    for (int i = 0; i < 5; i++) numbers[1 + i] = starts[i] - 1;
}

int grid_pass(store *s, const join_info *j, pass *found, const route_info **taken) {
    const survey_info *info = &s->module->surveys.at[j->surveys[!j->role]];
    survey *v = &s->surveys[j->surveys[!j->role]];
    int axes = info->grid->axes;
    EACH(route, j->routes) {
        const plan_info *plan = &info->grid->plans.at[route->plan];
        survey trial = *v;
        bool suits = measure(s, info, plan, &trial);
        if (suits && route->compare != NONE)
            TRY(is_centred(s, route, &trial, &s->surveys[j->surveys[j->role]], axes, &suits));
        if (!suits) continue;
        if (!v->built || v->grid.plan != route->plan) {
            *v = trial, v->built = 0;
            TRY(build(s, info, plan, v));
            v->built = now(s), v->grid.plan = route->plan;
        }
        *taken = route;
        if (route->compare != NONE) {
            find_lines(v, axes, found->numbers);
        } else {
            memcpy(found->numbers + 1, v->grid.spans, 8 * axes);
            memcpy(found->numbers + 1 + axes, v->grid.box, 16 * axes);
        }
        break; /* the last one suits any rows */
    }
    return OK;
}
