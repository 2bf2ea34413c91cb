/* Makes stores, and moves values between them and the program's arrays. */
#include "runtime.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_POSITIONS (INT32_MAX - 4 * BLOCK)
#define MAX_EXTENT (1 << 30)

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

void fill_masks(const table *t) {
    uint16_t *masks = (uint16_t *)t->masks.data;
    for (int64_t p = 0; p < t->capacity; p++)
        masks[p / BLOCK] |= (ints(t->row_ids)[p] != NO_ROW) << p % BLOCK;
}

static int make_table(table *t, const table_info *info, const int32_t *sizes) {
    int64_t lines = 1, length = info->axes ? sizes[info->axes - 1] : 1;
    for (int axis = 0; axis < info->axes; axis++) {
        t->shape[axis] = sizes[axis];
        if (info->is_grid ? sizes[axis] < 1 || sizes[axis] > MAX_EXTENT : sizes[axis] < 0)
            return fail(DATA_ERROR, "%s cannot have the size %" PRId32, info->name, sizes[axis]);
        if (axis + 1 < info->axes) lines *= sizes[axis];
    }
    int64_t line = whole_blocks(length);
    if (lines > MAX_POSITIONS / line)
        return fail(DATA_ERROR, "%s is limited to %d rows", info->name, MAX_POSITIONS);
    t->count = lines * length, t->capacity = lines * line, t->pitch = info->is_grid ? line : 0;
    TRY(allocate(&t->row_ids, 4 * t->capacity));
    TRY(allocate(&t->masks, t->capacity / 8));
    if (!(t->positions = malloc(4 * t->count + 4))) return no_memory();
    memset(t->row_ids.data, 0xff, 4 * t->capacity);
    for (int64_t id = 0; id < t->count; id++) {
        t->positions[id] = (int32_t)(id / length * line + id % length);
        ints(t->row_ids)[t->positions[id]] = (int32_t)id;
    }
    fill_masks(t);
    return OK;
}

static int fill_store(store *s, const int32_t *sizes, int threads) {
    const module_info *m = s->module;
#define ROOM(member, list) (s->member = calloc(m->list.count + 1, sizeof *s->member))
    if (!ROOM(tables, tables) || !ROOM(buffers, buffers) || !ROOM(globals, globals) ||
        !ROOM(sets, sets) || !ROOM(is_complete, fields) || !ROOM(lists, inverses) ||
        !ROOM(bindings, tasks))
        return no_memory();
    for (int i = 0; i < m->tables.count; sizes += m->tables.at[i++].axes)
        TRY(make_table(&s->tables[i], &m->tables.at[i], sizes));
    for (int i = 0; i < m->buffers.count; i++)
        TRY(allocate(&s->buffers[i],
                     s->tables[m->buffers.at[i].table].capacity * m->buffers.at[i].stride));
    for (int i = 0; i < m->fields.count; i++)
        for (int slot = 0; slot < m->fields.at[i].slots.count; slot++)
            if (m->fields.at[i].slots.at[slot].is_key)
                for (int64_t p = 0; p < s->tables[m->fields.at[i].table].capacity; p++)
                    *key_at(s, (key_info){i, slot}, p) = NO_ROW;
    for (int i = 0; i < m->globals.count; i++) {
        TRY(allocate(&s->globals[i], 8 * m->globals.at[i].initial.count));
        memcpy(s->globals[i].data, m->globals.at[i].initial.at, 8 * m->globals.at[i].initial.count);
    }
    for (int i = 0; i < m->sets.count; i++)
        if (!(s->sets[i] = calloc(s->tables[m->sets.at[i].table].count + 1, 1))) return no_memory();
    return ra_pool_create(threads, &s->pool);
}

int ra_create(const module_info *module, const int32_t *sizes, int threads, store **made) {
    if (!made) return fail(DATA_ERROR, "there is no place to put the new store");
    *made = NULL;
    if (!sizes) return fail(DATA_ERROR, "a store needs the sizes of its tables");
    TRY(check_processor(module->width));
    store *s = calloc(1, sizeof *s);
    if (!s) return no_memory();
    s->poll = poll_store, s->module = module, s->epoch = 1, s->needs_slices = true;
    int status = fill_store(s, sizes, threads);
    if (status) ra_destroy(s);
    else *made = s;
    return status;
}

void ra_destroy(store *s) {
    if (!s) return;
    const module_info *m = s->module;
    ra_pool_destroy(s->pool);
    for (int i = 0; s->bindings && i < m->tasks.count; i++) unbind_task(s, i);
    for (int i = 0; s->tables && i < m->tables.count; i++) {
        table *t = &s->tables[i];
        release(&t->row_ids), release(&t->masks), release(&t->slices), free(t->positions);
    }
    for (int i = 0; s->buffers && i < m->buffers.count; i++) release(&s->buffers[i]);
    for (int i = 0; s->globals && i < m->globals.count; i++) release(&s->globals[i]);
    for (int i = 0; s->sets && i < m->sets.count; i++) free(s->sets[i]);
    for (int i = 0; s->lists && i < m->inverses.count; i++)
        release(&s->lists[i].starts), release(&s->lists[i].entries);
    free(s->tables), free(s->buffers), free(s->globals), free(s->sets);
    free(s->is_complete), free(s->lists), free(s->bindings), free(s);
}

static int check_array(const store *s, int field, const void *values, size_t count) {
    if (!s) return fail(DATA_ERROR, "there is no store");
    const field_info *f = &s->module->fields.at[field];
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
        if (key >= limit || key < -slot->is_nullable)
            return fail(DATA_ERROR,
                        "row %" PRId64 " of %s would be %" PRId32 ", but its table has %" PRId64
                        " rows. Keys count from 0%s",
                        id, f->name, key, limit, slot->is_nullable ? ", and -1 for None" : "");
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
            char *to = slot_at(s, slot, s->buffers[slot->buffer].data, t->positions[id]);
            memcpy(to, (const char *)values + id * f->host_size + slot->host_offset, slot->size);
            if (slot->is_bool) *to = *to != 0;
            if (slot->is_key && *(int32_t *)to != NO_ROW)
                *(int32_t *)to = s->tables[slot->target].positions[*(int32_t *)to];
        }
    if (has_keys) {
        keys_changed(s, field);
        s->needs_order = true, s->epoch++;
    }
    return OK;
}

int ra_read(store *s, int field, void *values, size_t count) {
    TRY(check_array(s, field, values, count));
    const field_info *f = &s->module->fields.at[field];
    const table *t = &s->tables[f->table];
    for (int64_t id = 0; id < t->count; id++)
        EACH(slot, f->slots) {
            const char *from = slot_at(s, slot, s->buffers[slot->buffer].data, t->positions[id]);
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
    return OK;
}

int ra_get(store *s, int global, void *value) {
    if (!s || !value) return fail(DATA_ERROR, "there is no store, or no place for the value");
    EACH(slot, s->module->globals.at[global].slots)
        memcpy((char *)value + slot->host_offset, s->globals[global].data + slot->offset,
               slot->size);
    return OK;
}

int ra_choose(store *s, int set, const int32_t *ids, size_t count) {
    if (!s || (count && !ids)) return fail(DATA_ERROR, "there is no store, or no array of ids");
    const set_info *info = &s->module->sets.at[set];
    int64_t rows = s->tables[info->table].count;
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= rows)
            return fail(DATA_ERROR, "%s cannot have row %" PRId32 ", since %s has %" PRId64 " rows",
                        info->name, ids[i], s->module->tables.at[info->table].name, rows);
    memset(s->sets[set], 0, rows);
    for (size_t i = 0; i < count; i++) s->sets[set][ids[i]] = true;
    for (int i = 0; i < s->module->tasks.count; i++)
        if (s->module->tasks.at[i].set == set) s->bindings[i].epoch = 0;
    return OK;
}

int check_complete(store *s, int field) {
    const field_info *f = &s->module->fields.at[field];
    const table *t = &s->tables[f->table];
    for (int slot = 0; !s->is_complete[field] && slot < f->slots.count; slot++)
        if (f->slots.at[slot].is_key && !f->slots.at[slot].is_nullable)
            for (int64_t id = 0; id < t->count; id++)
                if (*key_at(s, (key_info){field, slot}, t->positions[id]) == NO_ROW)
                    return fail(DATA_ERROR, "%s was never loaded or written on row %" PRId64,
                                f->name, id);
    s->is_complete[field] = true;
    return OK;
}

void keys_changed(store *s, int field) {
    const module_info *m = s->module;
    for (int i = 0; i < m->inverses.count; i++)
        EACH(key, m->inverses.at[i].keys)
            if (key->field == field) s->lists[i].is_current = false;
    EACH(slicing, m->slicings) s->needs_slices |= slicing->keys.at[0].field == field;
}
