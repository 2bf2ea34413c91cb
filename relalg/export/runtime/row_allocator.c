/* Opens an edit phase, grows tables during it, and flushes it, which renumbers the rows.
 * See relalg/edits/row_allocator.py. When a phase begins, each row's stable id is its id. */
#include "edits.h"

#include <stdlib.h>
#include <string.h>

static counters *counters_of(const store *s, const allocator_info *allocator) {
    return (counters *)s->buffers[allocator->counters].data;
}

const allocator_info *allocator_of(const store *s, int which) {
    const allocator_info *allocator = s->module->edits->allocators.at;
    while (allocator->table != which) allocator++;
    return allocator;
}

static int extend_allocator(store *s, const allocator_info *allocator, int64_t capacity) {
    TRY(extend(&s->buffers[allocator->counters], 2 * sizeof(counters)));
    TRY(extend(&s->buffers[allocator->free], 4 * capacity));
    TRY(extend(&s->buffers[allocator->changed], capacity / EDIT_PAGE + 1));
    TRY(make_room(&s->edits->spares[allocator->table], sizeof(work) * capacity));
    return extend_ids(s, allocator->table, capacity);
}

static int open_allocator(store *s, const allocator_info *allocator) {
    const table *t = &s->tables[allocator->table];
    bool is_view = s->module->tables.at[allocator->table].view != NONE;
    TRY(extend_allocator(s, allocator, t->capacity));
    TRY(extend(&s->buffers[allocator->records], sizeof(record) * t->capacity));
    record *records = records_of(s, allocator);
    int32_t *holes = ints(s->buffers[allocator->free]), top = 0;
    for (int64_t p = t->capacity; p--;) {
        int32_t id = ints(t->row_ids)[p];
        records[p] =
            (record){.stable_id = id, .mark = is_view && id != NO_ROW ? records[p].mark : 0};
        if (id == NO_ROW) holes[top++] = (int32_t)p;
    }
    *counters_of(s, allocator) = (counters){.top = top, .next_stable_id = t->count};
    return OK;
}

/* Have `stop` items of two integers, and make those from `first` on those of an empty list. */
static int extend_pairs(memory *m, int64_t first, int64_t stop, int32_t second) {
    TRY(extend(m, 8 * stop));
    for (int64_t i = first; i < stop; i++) ints(*m)[2 * i] = -1, ints(*m)[2 * i + 1] = second;
    return OK;
}

static int too_many(const store *s, int which, int64_t limit) {
    return FAIL(DATA_ERROR, TOO_MANY_EDITED_ROWS, .table = s->module->tables.at[which].name,
                .most = limit);
}

/* Fill the work list with these rows, or with the first `count` if `ids` is NULL. */
int load_work(store *s, int which, const int32_t *ids, int64_t count) {
    TRY(reserve(s, (array_info){1, &s->module->edits->work}, count));
    work *items = (work *)s->buffers[s->module->edits->work].data;
    for (int64_t i = 0; i < count; i++) {
        int64_t id = ids ? ids[i] : i;
        items[i] = (work){.position = ints(s->tables[which].positions)[id], .stable_id = id};
    }
    return OK;
}

static int build_list(store *s, const listing_info *listing) {
    const table *source = &s->tables[listing->source];
    if (source->capacity > MAX_POSITIONS >> listing->shift)
        return too_many(s, listing->source, MAX_POSITIONS >> listing->shift);
    TRY(extend_pairs(&s->buffers[listing->ends], 0, s->tables[listing->target].capacity, -1));
    TRY(extend_pairs(&s->buffers[listing->links], 0, source->capacity << listing->shift,
                     EDIT_UNLINKED));
    TRY(load_work(s, listing->source, NULL, source->count));
    return RUN_ITEMS(s, listing->build, 1, .count = source->count);
}

int open_edit_phase(store *s) {
    const edits_info *b = s->module->edits;
    TRY(reserve(s, (array_info){1, &b->state}, 1));
    TRY(reserve(s, (array_info){1, &b->queue}, b->queue_length));
    *(state *)s->buffers[b->state].data = (state){0};
    EACH(allocator, b->allocators) TRY(open_allocator(s, allocator));
    for (int i = 0; i < b->listings.count; i++) {
        moment *listed = &s->edits->listed[i];
        if (*listed > s->rearranged && !has_changed(s, &b->listings.at[i].watch, *listed)) continue;
        *listed = 0;
        TRY(build_list(s, &b->listings.at[i]));
        *listed = now(s);
    }
    return OK;
}

/* Add holes at the end of a table. Nothing changes if memory runs out. */
int grow(store *s, const allocator_info *allocator) {
    const module_info *m = s->module;
    table *t = &s->tables[allocator->table];
    int64_t old = t->capacity, limit = MAX_POSITIONS;
    EACH(listing, m->edits->listings)
        if (listing->source == allocator->table)
            limit = least(limit, MAX_POSITIONS >> listing->shift);
    int64_t capacity =
        least(whole_blocks(old + old / 4 + RESIZING_LEAST_GROWTH), limit / BLOCK * BLOCK);
    if (capacity <= old) return too_many(s, allocator->table, limit);
    TRY(extend_allocator(s, allocator, capacity));
    TRY(extend(&s->buffers[allocator->records], sizeof(record) * capacity));
    for (int i = 0; i < m->buffers.count; i++)
        if (m->buffers.at[i].table == allocator->table)
            TRY(extend(&s->buffers[i], capacity * m->buffers.at[i].stride));
    EACH(listing, m->edits->listings) {
        if (listing->target == allocator->table)
            TRY(extend_pairs(&s->buffers[listing->ends], old, capacity, -1));
        if (listing->source == allocator->table)
            TRY(extend_pairs(&s->buffers[listing->links], old << listing->shift,
                             capacity << listing->shift, EDIT_UNLINKED));
    }
    for (int64_t p = capacity; p-- > old;) {
        records_of(s, allocator)[p] = (record){.stable_id = -1}, ints(t->row_ids)[p] = NO_ROW;
        ints(s->buffers[allocator->free])[counters_of(s, allocator)->top++] = (int32_t)p;
    }
    blank_keys(s, allocator->table, old, capacity);
    t->capacity = capacity;
    return OK;
}

/* A transaction that stopped may have left a stable id and keys in a hole. */
static void clear_holes(store *s, const allocator_info *allocator) {
    const int32_t *holes = ints(s->buffers[allocator->free]);
    int32_t count = counters_of(s, allocator)->top;
    for (int32_t i = 0; i < count; i++) records_of(s, allocator)[holes[i]].stable_id = -1;
    EACH(field, s->module->fields)
        if (field->table == allocator->table)
            EACH(slot, field->slots)
                for (int32_t i = 0; slot->is_key && i < count; i++)
                    *(int32_t *)slot_at(s, slot, s->buffers[slot->buffer].data, holes[i]) = NO_ROW;
}

/* Free a view's rows that nothing emits. If there were any, its lists are stale. */
bool drop_uncounted(store *s, int which) {
    const allocator_info *allocator = allocator_of(s, which);
    counters *stack = counters_of(s, allocator);
    int32_t before = stack->top;
    clear_holes(s, allocator);
    for (int64_t p = 0; p < s->tables[which].capacity; p++)
        if (records_of(s, allocator)[p].stable_id >= 0 && !records_of(s, allocator)[p].mark)
            ints(s->buffers[allocator->free])[stack->top++] = (int32_t)p;
    return stack->top != before;
}

static int by_stable_id(const void *a, const void *b) {
    int64_t x = ((const work *)a)->stable_id, y = ((const work *)b)->stable_id;
    return (x > y) - (x < y);
}

/* List the rows' positions by stable id. The old rows keep their order, so only the new ones need
 * sorting. */
static int64_t order_by_stable_id(store *s, const allocator_info *allocator, bool sorts) {
    table *t = &s->tables[allocator->table];
    const record *records = records_of(s, allocator);
    work *fresh = (work *)s->edits->spares[allocator->table].data;
    int32_t *positions = ints(t->positions);
    int64_t count = 0, made = 0;
    for (int64_t id = 0; id < t->count; id++)
        if (records[positions[id]].stable_id == id) positions[count++] = positions[id];
    bool is_sorted = true;
    for (int64_t p = 0; p < t->capacity; p++)
        if (records[p].stable_id >= t->count) {
            is_sorted &= !made || fresh[made - 1].stable_id < records[p].stable_id;
            fresh[made++] = (work){.position = (int32_t)p, .stable_id = records[p].stable_id};
        }
    if (sorts && !is_sorted) qsort(fresh, made, sizeof *fresh, by_stable_id);
    for (int64_t i = 0; i < made; i++) positions[count++] = fresh[i].position;
    return count;
}

/* Radix sort a view's rows by their keys. The tables that those lead to must have their ids. */
static void order_by_keys(store *s, const view_info *view, int64_t count) {
    int32_t *positions = ints(s->tables[view->table].positions);
    int32_t *earlier = ints(s->edits->spares[view->table]), *ids = earlier + count;
    for (const key_info *key = view->keys.at + view->keys.count; key-- > view->keys.at;) {
        int target = s->module->fields.at[key->field].slots.at[key->slot].target;
        int32_t *cursors = ints(s->edits->spares[target]);
        memset(cursors, 0, 4 * (s->tables[target].count + 1));
        memcpy(earlier, positions, 4 * count);
        for (int64_t i = 0; i < count; i++)
            cursors[1 + (ids[i] = ints(s->tables[target].row_ids)[*key_at(s, *key, earlier[i])])]++;
        for (int64_t id = 1; id < s->tables[target].count; id++) cursors[id] += cursors[id - 1];
        for (int64_t i = 0; i < count; i++) positions[cursors[ids[i]]++] = earlier[i];
    }
}

/* While a table's ids change, its subsets hold positions. */
static void pin_subset(subset *set, const table *t, const record *records) {
    for (int64_t i = 0; i < set->count; i++) {
        int32_t id = ints(set->ids)[i], p = ints(set->ids)[i] = ints(t->positions)[id];
        if (records[p].stable_id != id) set->is_lost = true, set->count = 0;
    }
}

void flush(store *s, int which) {
    const module_info *m = s->module;
    const allocator_info *allocator = allocator_of(s, which);
    table *t = &s->tables[which];
    int view = m->tables.at[which].view;
    clear_holes(s, allocator);
    for (int i = 0; i < m->sets.count; i++)
        if (m->sets.at[i].table == which) pin_subset(&s->sets[i], t, records_of(s, allocator));
    t->count = t->shape[0] = (int32_t)order_by_stable_id(s, allocator, view == NONE);
    if (view != NONE) order_by_keys(s, &m->edits->views.at[view], t->count);
    memset(t->row_ids.data, 0xff, 4 * t->capacity);
    for (int32_t id = 0; id < t->count; id++) ints(t->row_ids)[ints(t->positions)[id]] = id;
    fill_masks(t, 0);
    for (int i = 0; i < m->sets.count; i++)
        for (int64_t k = 0; m->sets.at[i].table == which && k < s->sets[i].count; k++)
            ints(s->sets[i].ids)[k] = ints(t->row_ids)[ints(s->sets[i].ids)[k]];
    t->is_shuffled = true;
    rows_changed(s, which);
}

/* Close the holes among the rows if they are many. With too little memory for that, they stay. */
void compact_if_sparse(store *s, int which) {
    const table *t = &s->tables[which];
    int64_t used = t->capacity;
    while (used && ints(t->row_ids)[used - 1] == NO_ROW) used--;
    if (used - t->count > RESIZING_HOLES * t->count + RESIZING_LEAST_GROWTH ||
        t->capacity > RESIZING_MOST_SLACK * (t->count + RESIZING_LEAST_GROWTH))
        close_holes(s, which, false);
}
