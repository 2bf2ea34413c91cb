/* Runs an entry's launches, swaps, loops and conditions, and words a kernel's failure. */
#include "runtime.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t site, lanes, start;
    char values[];
} note;

static int stopped(void) { return fail(STOPPED, "the run was stopped"); }

/* `type` is NumPy's letter for it, or 'r' for a row's id. */
static int show(char *text, size_t room, char type, const char *vector, int lane) {
#define SHOW(held, format, shown) snprintf(text, room, format, (shown)((const held *)vector)[lane])
    switch (type) {
    case '?': return snprintf(text, room, "%s", vector[lane] ? "True" : "False");
    case 'b': return SHOW(int8_t, "%d", int);
    case 'B': return SHOW(uint8_t, "%d", int);
    case 'h': return SHOW(int16_t, "%d", int);
    case 'H': return SHOW(uint16_t, "%d", int);
    case 'r':
        if (((const int32_t *)vector)[lane] == NO_ROW) return snprintf(text, room, "None");
        /* fall through */
    case 'i': return SHOW(int32_t, "%" PRId32, int32_t);
    case 'I': return SHOW(uint32_t, "%" PRIu32, uint32_t);
    case 'q': return SHOW(int64_t, "%" PRId64, int64_t);
    case 'Q': return SHOW(uint64_t, "%" PRIu64, uint64_t);
    case 'f': return SHOW(float, "%.7g", double);
    case 'd': return SHOW(double, "%.16g", double);
    }
    return 0;
}

static int failure(const store *s, const task_info *task, const binding *b) {
    const note *first = NULL;
    int32_t row = INT32_MAX, lane = 0;
    for (int64_t part = 0; part < b->parts; part++) {
        const note *n = (const note *)(b->notes.data + part * task->note_size);
        for (int i = 0; n->site && i < BLOCK; i++)
            if (n->lanes >> i & 1 && ints(s->tables[task->table].row_ids)[n->start + i] < row)
                first = n, lane = i, row = ints(s->tables[task->table].row_ids)[n->start + i];
    }
    if (!first) return stopped();
    const site_info *site = &task->sites.at[first->site - 1];
    const table_info *rows = &s->module->tables.at[task->table];
    const char *vector = first->values;
    char text[768] = "";
    EACH(piece, site->pieces) {
        snprintf(text + strlen(text), sizeof text - strlen(text), "%s", piece->text);
        show(text + strlen(text), sizeof text - strlen(text), piece->type, vector, lane);
        vector += 8 * s->module->width;
    }
    if (!rows->axes) return fail(site->status, "in %s: %s", task->name, text);
    return fail(site->status, "in %s, on row %" PRId32 " of %s: %s", task->name, row, rows->name,
                text);
}

static int prepare(store *s, const task_info *task) {
    EACH(field, task->needed_keys)
        if (!s->is_complete[*field]) TRY(check_complete(s, *field));
    if (s->needs_order || s->needs_slices) TRY(arrange(s));
    EACH(inverse, task->inverses) TRY(make_lists(s, *inverse));
    return OK;
}

static int launch(store *s, int which, const uint64_t *numbers) {
    const task_info *task = &s->module->tasks.at[which];
    binding *b = &s->bindings[which];
    TRY(prepare(s, task));
    if (b->epoch != s->epoch) TRY(bind_task(s, which));
    if (task->parameters) memcpy(b->words, numbers, 8 * task->parameters);
    bool has_failed = ra_pool_run(s->pool, task->rows, b->words, b->parts, s);
    if (!has_failed && b->merge_parts)
        ra_pool_run(s->pool, task->merge, b->words, b->merge_parts, s);
    EACH(field, task->changed_keys) keys_changed(s, *field);
    if (!has_failed) return OK;
    b->epoch = 0; /* its notes and copies are no longer blank */
    return failure(s, task, b);
}

static void swap(store *s, int a, int b) {
    memory held = s->buffers[a];
    s->buffers[a] = s->buffers[b], s->buffers[b] = held;
}

static void swapped_keys(store *s, int a, int b) {
    bool was_complete = s->is_complete[a];
    s->is_complete[a] = s->is_complete[b], s->is_complete[b] = was_complete;
    keys_changed(s, a), keys_changed(s, b);
}

static bool holds(const store *s, int flag) { return *s->globals[flag].data; }

static int run(store *s, const command_info *c, int count, const uint64_t *numbers) {
    if (s->poll(s)) return stopped();
    for (const command_info *end = c + count; c < end; c += 1 + c->first + c->second) {
        const command_info *first = c + 1, *second = first + c->first;
        switch (c->kind) {
        case RUN: TRY(launch(s, c->a, c->numbers ? c->numbers : numbers)); break;
        case SWAP: swap(s, c->a, c->b); break;
        case SWAPPED_KEYS: swapped_keys(s, c->a, c->b); break;
        case REPEAT:
            for (uint64_t turn = 0; turn < c->times; turn++) TRY(run(s, first, c->first, NULL));
            break;
        case WHEN:
            TRY(holds(s, c->a) ? run(s, first, c->first, NULL) : run(s, second, c->second, NULL));
            break;
        case WHILE:
            for (uint64_t turn = 0;; turn++) {
                TRY(run(s, first, c->first, NULL));
                if (!holds(s, c->a)) break;
                if (turn == c->times) return fail(KERNEL_ERROR, "%s", c->message);
                TRY(run(s, second, c->second, NULL));
            }
            break;
        }
    }
    return OK;
}

/* Rows among the numbers are ids, and become positions once the rows have stopped moving. */
static int run_with_rows(store *s, const entry_info *entry, uint64_t *numbers) {
    TRY(arrange(s));
    for (int i = 0; i < entry->rows.count; i++) {
        const row_info *row = &entry->rows.at[i];
        int32_t *id = (int32_t *)&numbers[row->parameter];
        if (*id >= s->tables[row->table].count || *id < -row->is_nullable)
            return fail(DATA_ERROR, "%s has no row %" PRId32, s->module->tables.at[row->table].name,
                        *id);
        if (*id != NO_ROW) *id = s->tables[row->table].positions[*id];
    }
    return run(s, entry->commands.at, entry->commands.count, numbers);
}

int ra_run(store *s, int which, uint64_t *numbers) {
    if (!s) return fail(DATA_ERROR, "there is no store");
    s->is_stopping = false;
    return run_with_rows(s, &s->module->entries.at[which], numbers);
}
