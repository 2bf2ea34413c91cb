/* Runs one task, for rows or for the items of scratch arrays, and reports its failure. */
#include "runtime.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

int stopped(void) { return fail(STOPPED, "the run was stopped"); }

/* `type` is NumPy's letter for it, or ROW_LETTER for a row's id. */
static int show(char *text, size_t room, char type, const char *vector, int lane) {
#define SHOW(held, format, shown) snprintf(text, room, format, (shown)((const held *)vector)[lane])
    switch (type) {
    case '?': return snprintf(text, room, "%s", vector[lane] ? "True" : "False");
    case 'b': return SHOW(int8_t, "%d", int);
    case 'B': return SHOW(uint8_t, "%d", int);
    case 'h': return SHOW(int16_t, "%d", int);
    case 'H': return SHOW(uint16_t, "%d", int);
    case ROW_LETTER:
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
    const diagnostic *first = NULL;
    int64_t row = INT64_MAX;
    int lane = 0;
    for (int64_t part = 0; part < b->parts; part++) {
        const diagnostic *n = (const diagnostic *)(b->failures.data + part * task->failure_size);
        for (int i = 0; n->site && i < BLOCK; i++) {
            if (!(n->lanes >> i & 1)) continue;
            int64_t id =
                task->table < 0 ? n->start + i : ints(s->tables[task->table].row_ids)[n->start + i];
            if (id < row) first = n, lane = i, row = id;
        }
    }
    if (!first) return stopped();
    const site_info *site = &task->sites.at[first->site - 1];
    const table_info *rows = task->table < 0 ? NULL : &s->module->tables.at[task->table];
    const char *vector = first->values;
    char text[768] = "";
    EACH(piece, site->pieces) {
        snprintf(text + strlen(text), sizeof text - strlen(text), "%s", piece->text);
        show(text + strlen(text), sizeof text - strlen(text), piece->type, vector, lane);
        vector += 8 * s->module->width;
    }
    if (!rows || !rows->axes)
        return FAIL(site->status, FAILURE, .name = task->name, .message = text);
    return FAIL(site->status, FAILURE_ON_ROW, .name = task->name, .row = row, .table = rows->name,
                .message = text);
}

static int run_bound(store *s, int which) {
    const task_info *task = &s->module->tasks.at[which];
    binding *b = &s->bindings[which];
    int64_t pieces = b->parts - (b->hubs > 0);
    if (ra_pool_run(s->pool, task->rows, b->words, pieces, s) ||
        (b->hubs && task->rows(b->words, pieces, b->parts, s))) {
        b->made = 0; /* its failure records and copies are no longer blank */
        return failure(s, task, b);
    }
    if (b->merge_parts) ra_pool_run(s->pool, task->merge, b->words, b->merge_parts, s);
    return OK;
}

int run_items(store *s, int task, int64_t count, const arguments *given) {
    if (count <= 0) return OK;
    TRY(bind_items(s, task, count));
    s->module->tasks.at[task].pack(s->bindings[task].words, given);
    return run_bound(s, task);
}

static int run_kernel(store *s, int which, const uint64_t *numbers) {
    const task_info *task = &s->module->tasks.at[which];
    if (task->is_elastic) {
        if (!s->tables[task->table].count) return OK;
        TRY(bind_items(s, which, s->tables[task->table].count));
    }
    if (task->parameters) memcpy(s->bindings[which].words, numbers, 8 * task->parameters);
    return run_bound(s, which);
}

int launch(store *s, int which, const uint64_t *numbers) {
    const task_info *task = &s->module->tasks.at[which];
    TRY(prepare(s, &task->use));
    TRY(check_subset(s, task->set));
    if (!task->is_elastic) TRY(bind_task(s, which));
    int status = run_kernel(s, which, numbers);
    note_changes(s, &task->use);
    return status;
}

/* Make room for `count` items. Those that it had may be lost. */
int reserve(store *s, array_info array, int64_t count) {
    EACH(buffer, array)
        TRY(make_room(&s->buffers[*buffer],
                      whole_blocks(count) * s->module->buffers.at[*buffer].stride));
    return OK;
}

void reset(store *s, int global) {
    const global_info *info = &s->module->globals.at[global];
    memcpy(s->globals[global].data, info->initial.at, 8 * info->initial.count);
}
