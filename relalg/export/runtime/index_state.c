/* What every index keeps for a set: a description of each row, and the rows that it cannot hold. */
#include "joins.h"

#include <stdlib.h>

static int list_escaped(store *s, void *context, int64_t room, int64_t limit) {
    const index_info *info = context;
    return RUN_ITEMS(s, info->list_escaped, members(s, info->side.table, info->side.set),
                     .room = room, .limit = limit);
}

static int ascending(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static int find_escaped(store *s, const index_info *info, index_state *found) {
    int64_t length, count = 0;
    TRY(fill_log(s, &info->log, &found->room, INT32_MAX, list_escaped, (void *)info, &length));
    TRY(reserve(s, info->escaped, length));
    int32_t *logged = plane(s, info->log.items, 0), *ids = plane(s, info->escaped, 0);
    for (int64_t i = 0; i < length; i++)
        if (logged[i] != NO_ROW) ids[count++] = logged[i];
    qsort(ids, count, sizeof *ids, ascending);
    return OK;
}

int refresh_index(store *s, int which) {
    const index_info *info = &s->module->indexes.at[which];
    index_state *found = &s->indexes[which];
    if (!has_changed(s, &info->watch, found->refreshed)) return OK;
    found->refreshed = found->built = 0;
    TRY(reserve(s, info->described, s->tables[info->side.table].count));
    reset(s, info->seen);
    TRY(run_items(s, info->describe, members(s, info->side.table, info->side.set), NULL));
    found->escaped =
        read_counter(s, info->seen, info->grid ? SEEN_ESCAPED : 0); /* a tree has one slot */
    if (info->grid) TRY(read_cells(s, info, found));
    if (found->escaped) TRY(find_escaped(s, info, found));
    found->refreshed = now(s);
    return OK;
}
