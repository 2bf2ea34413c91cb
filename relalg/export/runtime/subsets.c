/* Named subsets, as the ids of their rows. */
#include "runtime.h"

#include <inttypes.h>

int ra_choose(store *s, int set, const int32_t *ids, size_t count) {
    if (!s || (count && !ids)) return fail(DATA_ERROR, "there is no store, or no array of ids");
    const set_info *info = &s->module->sets.at[set];
    TRY(visit_table(s, info->table));
    int64_t rows = s->tables[info->table].count;
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= rows)
            return fail(DATA_ERROR, "%s cannot have row %" PRId32 ", since %s has %" PRId64 " rows",
                        info->name, ids[i], s->module->tables.at[info->table].name, rows);
    subset *chosen = &s->sets[set];
    memory is_in = {0};
    TRY(allocate(&is_in, rows));
    int status = allocate(&chosen->ids, 4 * least(rows, (int64_t)count));
    if (!status) {
        for (size_t i = 0; i < count; i++) is_in.data[ids[i]] = true;
        chosen->count = 0, chosen->chosen = now(s), chosen->is_lost = false;
        for (int32_t id = 0; id < rows; id++)
            if (is_in.data[id]) ints(chosen->ids)[chosen->count++] = id;
    }
    release(&is_in);
    return status;
}

int check_subset(const store *s, int set) {
    if (set == NONE || !s->sets[set].is_lost) return OK;
    return fail(DATA_ERROR, "the subset %s had a row that has since gone. Choose its rows again",
                s->module->sets.at[set].name);
}

/* How many rows a subset has, or with NONE, its table. */
int64_t members(const store *s, int which, int set) {
    return set == NONE ? s->tables[which].count : s->sets[set].count;
}
