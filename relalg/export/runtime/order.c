/* The hidden order of rows, and inverses. relalg/storage/ makes the same choices, and gives the
 * reasons. Both run the loops over keys that backends/cpu/runtime/routines.py writes. */
#include "runtime.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void move_rows(store *s, int which, const int32_t *ids, int64_t capacity, const memory *to) {
    const table *t = &s->tables[which];
    EACH(field, s->module->fields)
        if (field->table == which)
            EACH(slot, field->slots) {
                char *old = s->buffers[slot->buffer].data;
                for (int64_t p = 0; p < capacity; p++) {
                    char *place = slot_at(s, slot, to[slot->buffer].data, p);
                    if (ids[p] != NO_ROW)
                        memcpy(place, slot_at(s, slot, old, ints(t->positions)[ids[p]]),
                               slot->size);
                    else if (slot->is_key) *(int32_t *)place = NO_ROW;
                }
            }
    for (int i = 0; i < s->module->buffers.count; i++) {
        const buffer_info *b = &s->module->buffers.at[i];
        for (int64_t p = 0; b->table == which && b->is_edit_metadata && p < capacity; p++)
            if (ids[p] != NO_ROW)
                memcpy(to[i].data + p * b->stride,
                       s->buffers[i].data + (int64_t)ints(t->positions)[ids[p]] * b->stride,
                       b->stride);
    }
}

/* Give each position the row whose id `order` has there. Nothing changes if memory runs out. */
static int renumber(store *s, int which, memory *order, int64_t capacity) {
    const module_info *m = s->module;
    table *t = &s->tables[which];
    memory masks = {0}, *moved = calloc(m->buffers.count + 1, sizeof *moved);
    int status = moved ? allocate(&masks, capacity / 8) : no_memory();
    for (int i = 0; !status && i < m->buffers.count; i++)
        if (m->buffers.at[i].table == which)
            status = allocate(&moved[i], capacity * m->buffers.at[i].stride);
    if (!status) {
        move_rows(s, which, ints(*order), capacity, moved);
        for (int i = 0; i < m->buffers.count; i++)
            if (moved[i].data) {
                release(&s->buffers[i]);
                s->buffers[i] = moved[i], moved[i] = (memory){0};
            }
        memory old = t->row_ids;
        release(&t->masks);
        t->row_ids = *order, t->masks = masks, t->capacity = capacity;
        *order = old, masks = (memory){0};
        fill_masks(t, 0);
        for (int64_t p = 0; p < capacity; p++)
            if (ints(t->row_ids)[p] != NO_ROW) ints(t->positions)[ints(t->row_ids)[p]] = (int32_t)p;
        EACH(field, m->fields)
            EACH(slot, field->slots)
                if (slot->is_key && slot->target == which)
                    for (int64_t p = 0; p < s->tables[field->table].capacity; p++) {
                        int32_t *key =
                            (int32_t *)slot_at(s, slot, s->buffers[slot->buffer].data, p);
                        if (*key != NO_ROW) *key = ints(t->positions)[ints(old)[*key]];
                    }
        for (int i = 0; i < m->inverses.count; i++) s->csrs[i].is_current = false;
        s->rearranged = now(s), t->is_shuffled = true;
        EACH(slicing, m->slicings)
            s->needs_slices |= slicing->source == which || slicing->target == which;
    }
    for (int i = 0; moved && i < m->buffers.count; i++) release(&moved[i]);
    free(moved), release(&masks), release(order);
    return status;
}

static int new_order(memory *order, int64_t capacity) {
    TRY(allocate(order, 4 * capacity));
    memset(order->data, 0xff, 4 * capacity);
    return OK;
}

/* Put the rows side by side: in the order of their ids, or else in the one that they have. */
int close_holes(store *s, int which, bool by_id) {
    table *t = &s->tables[which];
    memory order = {0};
    TRY(new_order(&order, whole_blocks(t->count)));
    for (int64_t p = 0, done = 0; done < t->count; p++)
        if (by_id || ints(t->row_ids)[p] != NO_ROW)
            ints(order)[done++] = by_id ? (int32_t)p : ints(t->row_ids)[p];
    TRY(renumber(s, which, &order, whole_blocks(t->count)));
    t->is_shuffled = !by_id;
    return OK;
}

/* Call a routine with the keys of a link, in blocks. */
static int64_t over_keys(const store *s, const link_info *link,
                         int64_t (*routine)(const routine_words *), routine_words words) {
    key_words keys[link->keys.count];
    for (int i = 0; i < link->keys.count; i++) {
        key_info key = link->keys.at[i];
        intptr_t base = (intptr_t)key_at(s, key, 0);
        keys[i] = (key_words){.base = base,
                              .block_stride = (intptr_t)key_at(s, key, BLOCK) - base,
                              .lane_stride = (intptr_t)key_at(s, key, 1) - base};
    }
    words.keys = keys, words.slots = link->keys.count, words.shift = __builtin_ctz(BLOCK);
    return routine(&words);
}

/* Add the number of rows that hold each target to its count, and give the sum of the counts. */
static int64_t count_referrers(const store *s, const link_info *link, int32_t *counts) {
    int64_t rows = s->tables[link->source].capacity, total = 0;
    over_keys(s, link, ra_distribute, (routine_words){.rows = rows, .cursors = counts, .step = 1});
    for (int64_t p = 0; p < s->tables[link->target].capacity; p++) total += counts[p];
    return total;
}

static void distribute_by_id(const store *s, const link_info *link, routine_words words) {
    const table *source = &s->tables[link->source];
    words.rows = source->count, words.positions = source->positions.data;
    over_keys(s, link, ra_distribute_by_id, words);
}

static int invert(const store *s, const link_info *link, csr *found) {
    int64_t size = s->tables[link->target].capacity;
    TRY(allocate(&found->starts, 4 * (size + 2)));
    int32_t *starts = ints(found->starts);
    int64_t total = count_referrers(s, link, starts + 2);
    if (total > MAX_POSITIONS) return FAIL(DATA_ERROR, INVERSE_TOO_LARGE, .most = MAX_POSITIONS);
    TRY(allocate(&found->entries, 4 * total));
    for (int64_t p = 2; p < size + 2; p++) starts[p] += starts[p - 1];
    /* Each key's cursor starts at its list, and ends at the next one's. */
    distribute_by_id(s, link,
                     (routine_words){.cursors = starts + 1, .step = 1, .out = found->entries.data});
    return OK;
}

/* Whether a row's first key is far from its `other` one, from the row itself if that is -1, or
 * from the next row's first key if it is 0. */
static bool are_far(const store *s, const link_info *link, int other) {
    double far =
        LOCALITY_FAR_FACTOR * pow((double)s->tables[link->target].count, LOCALITY_FAR_POWER);
    int64_t pairs = 0, distant = 0;
    for (int64_t p = 0; p + 1 < s->tables[link->source].capacity; p += 7) {
        int64_t a = *key_at(s, link->keys.at[0], p);
        int64_t b = other < 0 ? p : *key_at(s, link->keys.at[other], p + !other);
        if (a != NO_ROW && b != NO_ROW) pairs++, distant += llabs(a - b) > far;
    }
    return distant > LOCALITY_FAR * pairs || s->module->always_reorders;
}

/* Breadth first from a row with the fewest referrers, then from each row that was not reached. */
static void search(const store *s, const link_info *link, csr referrers, int32_t *queue,
                   bool *seen) {
    const table *t = &s->tables[link->target];
    const int32_t *starts = ints(referrers.starts);
    int32_t rim = ints(t->positions)[0];
    for (int64_t id = 0; id < t->count; id++) {
        int32_t p = ints(t->positions)[id];
        if ((uint32_t)(starts[p + 1] - starts[p] - 1) <
            (uint32_t)(starts[rim + 1] - starts[rim] - 1))
            rim = p;
    }
    routine_words words = {.starts = starts,
                           .entries = referrers.entries.data,
                           .seen = seen,
                           .out = queue,
                           .seeds = &rim,
                           .count = 1,
                           .is_self_linked = link->source == link->target};
    words.out = queue + over_keys(s, link, ra_breadth_first, words);
    words.seeds = t->positions.data, words.count = t->count;
    over_keys(s, link, ra_breadth_first, words);
}

/* Put a link's targets in breadth-first order, or its sources in the order of their first keys. */
static int follow_link(store *s, link_info link, bool moves_target) {
    int which = moves_target ? link.target : link.source;
    const table *t = &s->tables[which];
    csr referrers = {0};
    memory order = {0}, seen = {0};
    if (!moves_target) link.keys.count = 1;
    int status = invert(s, &link, &referrers);
    if (!status) status = new_order(&order, whole_blocks(t->count));
    if (!status) status = allocate(&seen, t->capacity);
    if (!status && moves_target) {
        search(s, &link, referrers, ints(order), (bool *)seen.data);
    } else if (!status) {
        int64_t found = ints(referrers.starts)[s->tables[link.target].capacity];
        memcpy(order.data, referrers.entries.data, 4 * found);
        for (int64_t id = 0; id < t->count; id++)
            if (*key_at(s, link.keys.at[0], ints(t->positions)[id]) == NO_ROW)
                ints(order)[found++] = ints(t->positions)[id];
    }
    for (int64_t i = 0; !status && i < t->count; i++)
        ints(order)[i] = ints(t->row_ids)[ints(order)[i]];
    release(&referrers.starts), release(&referrers.entries), release(&seen);
    if (!status) status = renumber(s, which, &order, whole_blocks(t->count));
    release(&order);
    return status;
}

static bool is_sliced(const store *s, int which) {
    EACH(slicing, s->module->slicings)
        if (slicing->source == which) return true;
    return false;
}

static int follow_links(store *s, bool moves_target) {
    EACH(link, s->module->links) {
        int which = moves_target ? link->target : link->source;
        bool is_far = false;
        if (s->tables[link->target].count < s->module->large || s->tables[which].pitch ||
            s->module->tables.at[which].is_output || is_sliced(s, which))
            continue;
        if (!moves_target) {
            is_far = link->source != link->target && are_far(s, link, 0);
        } else {
            is_far = link->source == link->target && are_far(s, link, -1);
            for (int i = 1; i < link->keys.count; i++) is_far |= are_far(s, link, i);
        }
        if (is_far) TRY(follow_link(s, *link, moves_target));
    }
    return OK;
}

static int by_rank(const void *a, const void *b) {
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

static int sort_by_degree(store *s, int which, const int32_t *degrees, int window) {
    const table *t = &s->tables[which];
    memory order = {0};
    TRY(new_order(&order, whole_blocks(t->count)));
    int64_t *ranks = malloc(window * sizeof *ranks);
    if (!ranks) return release(&order), no_memory();
    for (int64_t done = 0, p = 0; done < t->count;) {
        int count = 0;
        for (; count < window && p < t->capacity; p++)
            if (ints(t->row_ids)[p] != NO_ROW)
                ranks[count++] = (int64_t)(INT32_MAX - degrees[p]) << 32 | p;
        qsort(ranks, count, sizeof *ranks, by_rank);
        for (int i = 0; i < count; i++)
            ints(order)[done++] = ints(t->row_ids)[ranks[i] & INT32_MAX];
    }
    free(ranks);
    return renumber(s, which, &order, whole_blocks(t->count));
}

/* Count each target's referrers, choose the form of their slices, and give its cost. The code was
 * compiled for tails, so there are always words for them. */
static int64_t count_degrees(const store *s, const link_info *slicing, routine_words *words,
                             int32_t *degrees, int64_t *held) {
    int64_t size = s->tables[slicing->target].capacity;
    memset(degrees, 0, 4 * size);
    *held = count_referrers(s, slicing, degrees);
    *words = (routine_words){
        .cursors = degrees, .count = size / BLOCK, .step = TAILED_WORDS, .form = FORM_GROUPED};
    if (slicing->form == FORM_GROUPED) return *held + size;
    words->form = FORM_TAILED;
    int64_t tailed = ra_lay_out_slices(words);
    words->form = FORM_PLAIN;
    int64_t plain = ra_lay_out_slices(words);
    if (tailed < SLICING_TAILS_PAY * plain) words->form = FORM_TAILED;
    return words->form == FORM_TAILED ? tailed : plain;
}

/* Find where each slice and tail starts. They take no more than `most` positions. */
static int lay_out(const store *s, const link_info *link, routine_words *words, int64_t most,
                   memory *starts) {
    if (most + 2 * BLOCK > MAX_POSITIONS)
        return fail(DATA_ERROR, "the keys of %s are too uneven for the layout that was exported",
                    s->module->fields.at[link->keys.at[0].field].name);
    TRY(allocate(starts, 4 * (words->count * TAILED_WORDS + 1)));
    words->starts = starts->data;
    ra_lay_out_slices(words);
    return OK;
}

static int64_t end_of(const routine_words *words) {
    return ((const int32_t *)words->starts)[words->count * TAILED_WORDS] + BLOCK;
}

/* Copy a slot into the order of some entries, unless it is as it was when last `copied`. */
static int copy_slot(const store *s, key_info which, moment copied, memory entries, int64_t count,
                     memory *copy) {
    if (copied && s->field_times[which.field] < copied) return OK;
    const slot_info *slot = &s->module->fields.at[which.field].slots.at[which.slot];
    TRY(allocate(copy, count * slot->size));
    for (int64_t i = 0; i < count; i++) {
        char *place = copy->data + i * slot->size;
        if (ints(entries)[i] != NO_ROW)
            memcpy(place, slot_at(s, slot, s->buffers[slot->buffer].data, ints(entries)[i]),
                   slot->size);
        else if (slot->is_key) *(int32_t *)place = NO_ROW;
    }
    return OK;
}

static int make_index(const store *s, const link_info *link, csr *found, int32_t *degrees) {
    memory *index = found->index;
    routine_words words;
    int64_t held, cost = count_degrees(s, link, &words, degrees, &held);
    TRY(lay_out(s, link, &words, cost, &index[INDEX_WORDS]));
    int64_t size = end_of(&words);
    TRY(allocate(&index[INDEX_MASKS], size / 8));
    TRY(new_order(&index[INDEX_ENTRIES], size));
    words.step = BLOCK, words.out = index[INDEX_ENTRIES].data;
    distribute_by_id(s, link, words);
    for (int64_t p = 0; p < size; p++)
        if (ints(index[INDEX_ENTRIES])[p] != NO_ROW)
            ((uint16_t *)index[INDEX_MASKS].data)[p / BLOCK] |= 1 << p % BLOCK;
    return OK;
}

int make_csr(store *s, int inverse) {
    const link_info *link = &s->module->inverses.at[inverse];
    csr *found = &s->csrs[inverse];
    if (!found->is_current) {
        TRY(invert(s, link, found));
        if (link->has_index) {
            memory degrees = {0};
            TRY(allocate(&degrees, 4 * s->tables[link->target].capacity));
            int status = make_index(s, link, found, ints(degrees));
            release(&degrees);
            TRY(status);
        }
        found->is_current = true, found->copied = 0;
    }
    memory *copy = found->copies, sliced = found->index[INDEX_ENTRIES];
    EACH(key, link->index_copies)
        TRY(copy_slot(s, *key, found->copied, sliced, sliced.size / 4, copy++));
    int64_t count = ints(found->starts)[s->tables[link->target].capacity];
    copy = found->copies + MOST_COPIES;
    EACH(key, link->csr_copies)
        TRY(copy_slot(s, *key, found->copied, found->entries, count, copy++));
    found->copied = now(s);
    return OK;
}

static int slice(store *s, const link_info *slicing, int32_t *degrees) {
    table *source = &s->tables[slicing->source], *target = &s->tables[slicing->target];
    bool is_free = !target->pitch && !is_sliced(s, slicing->target);
    for (const link_info *earlier = s->module->slicings.at; earlier < slicing; earlier++)
        is_free &= earlier->target != slicing->target;
    routine_words words;
    int64_t held, cost = count_degrees(s, slicing, &words, degrees, &held);
    for (int wide = 0; is_free && slicing->form != FORM_GROUPED && wide < 2; wide++)
        if (cost > (wide ? SLICING_WIDENING_PADDING : SLICING_TOLERABLE_PADDING) * held) {
            TRY(sort_by_degree(s, slicing->target, degrees,
                               wide ? SLICING_WIDE_WINDOW : SLICING_WINDOW));
            cost = count_degrees(s, slicing, &words, degrees, &held);
        }
    TRY(lay_out(s, slicing, &words, cost + source->count - held, &source->slices));
    int64_t padded = end_of(&words), capacity = whole_blocks(padded + source->count - held);
    memory order = {0};
    TRY(new_order(&order, capacity));
    words.step = BLOCK, words.out = order.data, words.writes_ids = true;
    distribute_by_id(s, slicing, words);
    for (int64_t id = 0; held < source->count && id < source->count; id++)
        if (*key_at(s, slicing->keys.at[0], ints(source->positions)[id]) == NO_ROW)
            ints(order)[padded++] = (int32_t)id;
    return renumber(s, slicing->source, &order, capacity);
}

/* Slices depend on the order of their targets, so they come last, and after any that slice those.
 */
int arrange(store *s) {
    if (s->needs_order) {
        TRY(follow_links(s, true));
        TRY(follow_links(s, false));
        s->needs_order = false;
    }
    if (s->needs_slices)
        EACH(slicing, s->module->slicings) {
            memory degrees = {0};
            TRY(allocate(&degrees, 4 * s->tables[slicing->target].capacity));
            int status = slice(s, slicing, ints(degrees));
            release(&degrees);
            TRY(status);
        }
    s->needs_slices = false;
    return OK;
}
