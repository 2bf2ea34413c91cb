/* Makes stores, and moves values between them and the program's arrays. */
#include "runtime.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int32_t poll_store(store *s) {
    return atomic_load_explicit(&s->is_stopping, memory_order_relaxed);
}

static int check_processor(int width) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if ((width >= 8 && !__builtin_cpu_supports("avx2")) ||
        (width >= 16 && !__builtin_cpu_supports("avx512f")))
        return fail(DEVICE_ERROR,
                    "this library is for a processor with %s, and this one has none. "
                    "Export it for an older one",
                    width >= 16 ? "AVX-512" : "AVX2");
#endif
    (void)width;
    return OK;
}

void fill_masks(const table *t, int64_t first) {
    uint16_t *masks = (uint16_t *)t->masks.data;
    for (int64_t block = first / BLOCK; block < t->capacity / BLOCK; block++) {
        uint16_t mask = 0;
        for (int lane = 0; lane < BLOCK; lane++)
            mask |= (ints(t->row_ids)[block * BLOCK + lane] != NO_ROW) << lane;
        masks[block] = mask;
    }
}

int extend_ids(store *s, int which, int64_t capacity) {
    table *t = &s->tables[which];
    TRY(extend(&t->row_ids, 4 * capacity));
    TRY(extend(&t->positions, 4 * capacity));
    return extend(&t->masks, capacity / 8);
}

void blank_keys(const store *s, int which, int64_t first, int64_t stop) {
    EACH(field, s->module->fields)
        if (field->table == which)
            EACH(slot, field->slots)
                for (int64_t p = first; slot->is_key && p < stop; p++)
                    *(int32_t *)slot_at(s, slot, s->buffers[slot->buffer].data, p) = NO_ROW;
}

static int make_table(table *t, const table_info *info, const int32_t *sizes) {
    int64_t lines = 1, length = info->axes ? sizes[info->axes - 1] : 1;
    for (int axis = 0; axis < info->axes; axis++) {
        t->shape[axis] = sizes[axis];
        if (info->is_grid ? sizes[axis] < 1 || sizes[axis] > MAX_EXTENT : sizes[axis] < 0)
            return fail(DATA_ERROR, "%s cannot have the size %" PRId32, info->name, sizes[axis]);
        if (axis + 1 < info->axes) lines *= sizes[axis];
    }
    int64_t line = info->is_grid && length < SHORT_LINE ? length : whole_blocks(length);
    if (lines > MAX_POSITIONS / line)
        return FAIL(DATA_ERROR, TOO_MANY_ROWS, .table = info->name, .most = MAX_POSITIONS);
    t->count = lines * length, t->capacity = whole_blocks(lines * line);
    t->pitch = info->is_grid ? line : 0;
    int64_t period = 4 * t->capacity >= BUFFER_STAGGERED_ABOVE ? BUFFER_PAGE / 4 : 2 * BLOCK;
    t->plane = t->capacity + ((PLANE_STAGGER - t->capacity) & (period - 1));
    TRY(allocate(&t->row_ids, 4 * t->capacity));
    TRY(allocate(&t->masks, t->capacity / 8));
    TRY(allocate(&t->positions, 4 * t->count));
    memset(t->row_ids.data, 0xff, 4 * t->capacity);
    for (int64_t id = 0; id < t->count; id++) {
        ints(t->positions)[id] = (int32_t)(id / length * line + id % length);
        ints(t->row_ids)[ints(t->positions)[id]] = (int32_t)id;
    }
    fill_masks(t, 0);
    return OK;
}

static int fill_store(store *s, const int32_t *sizes, int threads) {
    const module_info *m = s->module;
#define ROOM(member, list) (s->member = calloc(m->list.count + 1, sizeof *s->member))
    if (!ROOM(tables, tables) || !ROOM(buffers, buffers) || !ROOM(globals, globals) ||
        !ROOM(sets, sets) || !ROOM(is_complete, fields) || !ROOM(csrs, inverses) ||
        !ROOM(bindings, tasks) || !ROOM(field_times, fields) || !ROOM(global_times, globals))
        return no_memory();
    for (int i = 0; i < m->tables.count; i++) {
        const table_info *info = &m->tables.at[i];
        TRY(make_table(&s->tables[i], info, info->view == NONE ? sizes : &(int32_t){0}));
        if (info->view == NONE) sizes += info->axes;
    }
    for (int i = 0; i < m->buffers.count; i++) {
        const buffer_info *b = &m->buffers.at[i];
        const table *t = b->table < 0 ? &(table){0} : &s->tables[b->table];
        TRY(allocate(&s->buffers[i], (b->lanes == PLANAR ? t->plane : t->capacity) * b->stride));
    }
    for (int i = 0; i < m->tables.count; i++) blank_keys(s, i, 0, s->tables[i].capacity);
    for (int i = 0; i < m->globals.count; i++) {
        TRY(allocate(&s->globals[i], 8 * m->globals.at[i].initial.count));
        reset(s, i);
    }
    for (int i = 0; i < m->sets.count; i++) TRY(allocate(&s->sets[i].ids, 0));
    TRY(create_joins(s));
    TRY(create_edits(s));
    return ra_pool_create(threads, &s->pool);
}

int ra_create(const module_info *module, const int32_t *sizes, int threads, store **made) {
    if (!made) return fail(DATA_ERROR, "there is no place to put the new store");
    *made = NULL;
    if (!sizes) return fail(DATA_ERROR, "a store needs the sizes of its tables");
    TRY(check_processor(module->width));
    store *s = calloc(1, sizeof *s);
    if (!s) return no_memory();
    s->poll = poll_store, s->module = module, s->rearranged = now(s), s->needs_slices = true;
    int status = fill_store(s, sizes, threads);
    if (status) ra_destroy(s);
    else *made = s;
    return status;
}

void ra_destroy(store *s) {
    if (!s) return;
    const module_info *m = s->module;
    ra_pool_destroy(s->pool);
    destroy_edits(s);
    release(&s->tile);
    for (int i = 0; s->bindings && i < m->tasks.count; i++) unbind_task(s, i);
    for (int i = 0; s->tables && i < m->tables.count; i++) {
        table *t = &s->tables[i];
        release(&t->row_ids), release(&t->masks), release(&t->slices), release(&t->positions);
    }
    for (int i = 0; s->buffers && i < m->buffers.count; i++) release(&s->buffers[i]);
    for (int i = 0; s->globals && i < m->globals.count; i++) release(&s->globals[i]);
    for (int i = 0; s->sets && i < m->sets.count; i++) release(&s->sets[i].ids);
    for (int i = 0; s->csrs && i < m->inverses.count; i++) {
        release(&s->csrs[i].starts), release(&s->csrs[i].entries);
        for (int k = 0; k <= INDEX_ENTRIES; k++) release(&s->csrs[i].index[k]);
        for (int k = 0; k < 2 * MOST_COPIES; k++) release(&s->csrs[i].copies[k]);
    }
    free(s->tables), free(s->buffers), free(s->globals), free(s->sets);
    free(s->is_complete), free(s->csrs), free(s->bindings), free(s->joins), free(s->indexes);
    free(s->field_times), free(s->global_times), free(s);
}

int ra_count(store *s, int which, int32_t *count) {
    if (!s || !count) return fail(DATA_ERROR, "there is no store, or no place for the count");
    TRY(visit_table(s, which));
    *count = (int32_t)s->tables[which].count;
    return OK;
}

static int check_array(store *s, int field, const void *values, size_t count) {
    if (!s) return fail(DATA_ERROR, "there is no store");
    const field_info *f = &s->module->fields.at[field];
    TRY(visit_table(s, f->table));
    size_t wanted = (size_t)s->tables[f->table].count * f->items;
    if (count != wanted)
        return fail(DATA_ERROR, "%s has %zu items, %d for each row, but the array has %zu", f->name,
                    wanted, f->items, count);
    return values || !count ? OK : fail(DATA_ERROR, "there is no array for %s", f->name);
}

static int check_keys(const store *s, const field_info *f, const slot_info *slot,
                      const char *values) {
    int64_t limit = slot->target < 0 ? 0 : s->tables[slot->target].count;
    for (int64_t id = 0; id < s->tables[f->table].count; id++) {
        int32_t key;
        memcpy(&key, values + id * f->host_size + slot->host_offset, 4);
        if (key < limit && key >= -slot->is_nullable) continue;
#define FIELDS .row = id, .field = f->name, .key = key, .table = "its table", .count = limit
        return slot->is_nullable ? FAIL(DATA_ERROR, BAD_NULLABLE_KEY, FIELDS)
                                 : FAIL(DATA_ERROR, BAD_KEY, FIELDS);
    }
    return OK;
}

int ra_load(store *s, int field, const void *values, size_t count) {
    TRY(check_array(s, field, values, count));
    const field_info *f = &s->module->fields.at[field];
    const table *t = &s->tables[f->table];
    bool has_keys = false;
    EACH(slot, f->slots)
        if (slot->is_key) {
            has_keys = true;
            TRY(check_keys(s, f, slot, values));
        }
    for (int64_t id = 0; id < t->count; id++)
        EACH(slot, f->slots) {
            char *to = slot_at(s, slot, s->buffers[slot->buffer].data, ints(t->positions)[id]);
            memcpy(to, (const char *)values + id * f->host_size + slot->host_offset, slot->size);
            if (slot->is_bool) *to = *to != 0;
            if (slot->is_key && *(int32_t *)to != NO_ROW)
                *(int32_t *)to = ints(s->tables[slot->target].positions)[*(int32_t *)to];
        }
    field_changed(s, field);
    if (has_keys) s->needs_order = true, s->rearranged = now(s);
    return OK;
}

int ra_read(store *s, int field, void *values, size_t count) {
    TRY(check_array(s, field, values, count));
    const field_info *f = &s->module->fields.at[field];
    const table *t = &s->tables[f->table];
    for (int64_t id = 0; id < t->count; id++)
        EACH(slot, f->slots) {
            const char *from =
                slot_at(s, slot, s->buffers[slot->buffer].data, ints(t->positions)[id]);
            if (slot->is_key && *(const int32_t *)from != NO_ROW)
                from = s->tables[slot->target].row_ids.data + 4 * (int64_t)*(const int32_t *)from;
            memcpy((char *)values + id * f->host_size + slot->host_offset, from, slot->size);
        }
    return OK;
}

int ra_set(store *s, int global, const void *value) {
    if (!s || !value) return fail(DATA_ERROR, "there is no store, or no value");
    EACH(slot, s->module->globals.at[global].slots) {
        char *to = s->globals[global].data + slot->offset;
        memcpy(to, (const char *)value + slot->host_offset, slot->size);
        if (slot->is_bool) *to = *to != 0;
    }
    s->global_times[global] = now(s);
    return OK;
}

int ra_get(store *s, int global, void *value) {
    if (!s || !value) return fail(DATA_ERROR, "there is no store, or no place for the value");
    EACH(slot, s->module->globals.at[global].slots)
        memcpy((char *)value + slot->host_offset, s->globals[global].data + slot->offset,
               slot->size);
    return OK;
}
