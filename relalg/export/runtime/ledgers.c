/* Opens the books for a run of edits, makes room during it, and gives the rows their ids after it.
 * When it begins, each row's stable id is its id. */
#include "edits.h"

#include <stdlib.h>
#include <string.h>

static counters *counters_of(const store *s, const ledger_info *ledger) {
    return (counters *)s->buffers[ledger->counters].data;
}

const ledger_info *ledger_of(const store *s, int which) {
    const ledger_info *ledger = s->module->books->ledgers.at;
    while (ledger->table != which) ledger++;
    return ledger;
}

static int extend_ledger(store *s, const ledger_info *ledger, int64_t capacity) {
    TRY(extend(&s->buffers[ledger->counters], 2 * sizeof(counters)));
    TRY(extend(&s->buffers[ledger->free], 4 * capacity));
    TRY(extend(&s->buffers[ledger->changed], capacity / EDIT_PAGE + 1));
    TRY(make_room(&s->books->spares[ledger->table], sizeof(work) * capacity));
    return extend_ids(s, ledger->table, capacity);
}

static int open_ledger(store *s, const ledger_info *ledger) {
    const table *t = &s->tables[ledger->table];
    bool is_view = s->module->tables.at[ledger->table].view != NONE;
    TRY(extend_ledger(s, ledger, t->capacity));
    TRY(extend(&s->buffers[ledger->records], sizeof(record) * t->capacity));
    record *records = records_of(s, ledger);
    int32_t *holes = ints(s->buffers[ledger->free]), top = 0;
    for (int64_t p = t->capacity; p--;) {
        int32_t id = ints(t->row_ids)[p];
        records[p] = (record){.stable_id = id, .mark = is_view && id != NO_ROW ? records[p].mark : 0};
        if (id == NO_ROW) holes[top++] = (int32_t)p;
    }
    *counters_of(s, ledger) = (counters){.top = top, .next_stable_id = t->count};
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

/* With no ids, they count from zero. */
int load_work(store *s, int which, const int32_t *ids, int64_t count) {
    TRY(reserve(s, (array_info){1, &s->module->books->work}, count));
    work *items = (work *)s->buffers[s->module->books->work].data;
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

int open_books(store *s) {
    const books_info *b = s->module->books;
    TRY(reserve(s, (array_info){1, &b->state}, 1));
    TRY(reserve(s, (array_info){1, &b->queue}, b->queue_length));
    *(state *)s->buffers[b->state].data = (state){0};
    EACH(ledger, b->ledgers) TRY(open_ledger(s, ledger));
    for (int i = 0; i < b->listings.count; i++) {
        moment *listed = &s->books->listed[i];
        if (*listed > s->upset && !has_changed(s, &b->listings.at[i].watch, *listed)) continue;
        *listed = 0;
        TRY(build_list(s, &b->listings.at[i]));
        *listed = now(s);
    }
    return OK;
}

/* Add holes at the end of a table. Nothing changes if memory runs out. */
int grow(store *s, const ledger_info *ledger) {
    const module_info *m = s->module;
    table *t = &s->tables[ledger->table];
    int64_t old = t->capacity, limit = MAX_POSITIONS;
    EACH(listing, m->books->listings)
        if (listing->source == ledger->table) limit = least(limit, MAX_POSITIONS >> listing->shift);
    int64_t capacity =
        least(whole_blocks(old + old / 4 + RESIZING_LEAST_GROWTH), limit / BLOCK * BLOCK);
    if (capacity <= old) return too_many(s, ledger->table, limit);
    TRY(extend_ledger(s, ledger, capacity));
    TRY(extend(&s->buffers[ledger->records], sizeof(record) * capacity));
    for (int i = 0; i < m->buffers.count; i++)
        if (m->buffers.at[i].table == ledger->table)
            TRY(extend(&s->buffers[i], capacity * m->buffers.at[i].stride));
    EACH(listing, m->books->listings) {
        if (listing->target == ledger->table)
            TRY(extend_pairs(&s->buffers[listing->ends], old, capacity, -1));
        if (listing->source == ledger->table)
            TRY(extend_pairs(&s->buffers[listing->links], old << listing->shift,
                             capacity << listing->shift, EDIT_UNLINKED));
    }
    for (int64_t p = capacity; p-- > old;) {
        records_of(s, ledger)[p] = (record){.stable_id = -1}, ints(t->row_ids)[p] = NO_ROW;
        ints(s->buffers[ledger->free])[counters_of(s, ledger)->top++] = (int32_t)p;
    }
    blank_keys(s, ledger->table, old, capacity);
    t->capacity = capacity;
    return OK;
}

/* A transaction that stopped may have left a stable id and keys in a hole. */
static void clear_holes(store *s, const ledger_info *ledger) {
    const int32_t *holes = ints(s->buffers[ledger->free]);
    int32_t count = counters_of(s, ledger)->top;
    for (int32_t i = 0; i < count; i++) records_of(s, ledger)[holes[i]].stable_id = -1;
    EACH(field, s->module->fields)
        if (field->table == ledger->table)
            EACH(slot, field->slots)
                for (int32_t i = 0; slot->is_key && i < count; i++)
                    *(int32_t *)slot_at(s, slot, s->buffers[slot->buffer].data, holes[i]) = NO_ROW;
}

/* Free a view's rows that nothing emits. If there were any, its lists are stale. */
bool drop_uncounted(store *s, int which) {
    const ledger_info *ledger = ledger_of(s, which);
    counters *supply = counters_of(s, ledger);
    int32_t before = supply->top;
    clear_holes(s, ledger);
    for (int64_t p = 0; p < s->tables[which].capacity; p++)
        if (records_of(s, ledger)[p].stable_id >= 0 && !records_of(s, ledger)[p].mark)
            ints(s->buffers[ledger->free])[supply->top++] = (int32_t)p;
    return supply->top != before;
}

static int by_stable_id(const void *a, const void *b) {
    int64_t x = ((const work *)a)->stable_id, y = ((const work *)b)->stable_id;
    return (x > y) - (x < y);
}

/* The rows that were there keep their order, so only the new ones need sorting. */
static int64_t order_by_stable_id(store *s, const ledger_info *ledger, bool sorts) {
    table *t = &s->tables[ledger->table];
    const record *records = records_of(s, ledger);
    work *fresh = (work *)s->books->spares[ledger->table].data;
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

/* A stable sort by each key in turn, from the last. Their tables must have their ids. */
static void order_by_keys(store *s, const view_info *view, int64_t count) {
    int32_t *positions = ints(s->tables[view->table].positions);
    int32_t *earlier = ints(s->books->spares[view->table]), *ids = earlier + count;
    for (const key_info *key = view->keys.at + view->keys.count; key-- > view->keys.at;) {
        int target = s->module->fields.at[key->field].slots.at[key->slot].target;
        int32_t *cursors = ints(s->books->spares[target]);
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
    const ledger_info *ledger = ledger_of(s, which);
    table *t = &s->tables[which];
    int view = m->tables.at[which].view;
    clear_holes(s, ledger);
    for (int i = 0; i < m->sets.count; i++)
        if (m->sets.at[i].table == which) pin_subset(&s->sets[i], t, records_of(s, ledger));
    t->count = t->shape[0] = (int32_t)order_by_stable_id(s, ledger, view == NONE);
    if (view != NONE) order_by_keys(s, &m->books->views.at[view], t->count);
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
void tidy(store *s, int which) {
    const table *t = &s->tables[which];
    int64_t used = t->capacity;
    while (used && ints(t->row_ids)[used - 1] == NO_ROW) used--;
    if (used - t->count > RESIZING_HOLES * t->count + RESIZING_LEAST_GROWTH ||
        t->capacity > RESIZING_MOST_SLACK * (t->count + RESIZING_LEAST_GROWTH))
        close_holes(s, which, false);
}
