/* Runs an entry's launches, joins, operations, swaps, loops and conditions. */
#include "joins.h"

#include <inttypes.h>

/* Do a SWAP or a SWAPPED_FIELDS, on a table that is ready. */
void swap(store *s, const command_info *c) {
    if (c->kind == SWAP) {
        exchange(&s->buffers[c->a], &s->buffers[c->b]);
        return;
    }
    bool was_complete = s->is_complete[c->a];
    s->is_complete[c->a] = s->is_complete[c->b], s->is_complete[c->b] = was_complete;
    field_changed(s, c->a), field_changed(s, c->b);
}

static bool holds(const store *s, int flag) { return *s->globals[flag].data; }

int run_commands(store *s, const command_info *c, int count, const uint64_t *numbers) {
    if (s->poll(s)) return stopped();
    for (const command_info *end = c + count; c < end; c += 1 + c->first + c->second) {
        const command_info *first = c + 1, *second = first + c->first;
        switch (c->kind) {
        case RUN: TRY(launch(s, c->a, c->numbers ? c->numbers : numbers)); break;
        case JOIN: TRY(run_join(s, c->a, c->numbers ? c->numbers : numbers)); break;
        case OPERATE: TRY(operate(s, c->a, numbers)); break;
        case SWAP: TRY(ready_table(s, s->module->buffers.at[c->a].table)); /* fall through */
        case SWAPPED_FIELDS: swap(s, c); break;
        case REPEAT: {
            uint64_t turn = 0;
            if (c->a) TRY(run_tiles(s, c, &turn));
            for (; turn < c->times; turn++) TRY(run_commands(s, first, c->first, NULL));
            break;
        }
        case WHEN:
            TRY(holds(s, c->a) ? run_commands(s, first, c->first, NULL)
                               : run_commands(s, second, c->second, NULL));
            break;
        case WHILE:
            for (uint64_t turn = 0;; turn++) {
                TRY(run_commands(s, first, c->first, NULL));
                if (!holds(s, c->a)) break;
                if (turn == c->times) return fail(KERNEL_ERROR, "%s", c->message);
                TRY(run_commands(s, second, c->second, NULL));
            }
            break;
        }
    }
    return OK;
}

/* Rows among the numbers are ids. They become positions once the step can move no more rows. */
static int run_with_rows(store *s, const entry_info *entry, uint64_t *numbers) {
    const command_info *c = entry->commands.at;
    EACH(row, entry->rows) {
        int32_t id = (int32_t)numbers[row->parameter];
        TRY(ready_table(s, row->table));
        if (id >= s->tables[row->table].count || id < -row->is_nullable)
            return fail(DATA_ERROR, "%s has no row %" PRId32, s->module->tables.at[row->table].name,
                        id);
    }
    if (entry->rows.count && c->kind != OPERATE) {
        TRY(prepare(s, c->kind == RUN ? &s->module->tasks.at[c->a].use
                                      : &s->module->joins.at[c->a].use));
        EACH(row, entry->rows) {
            int32_t id = (int32_t)numbers[row->parameter];
            if (id != NO_ROW) numbers[row->parameter] = ints(s->tables[row->table].positions)[id];
        }
    }
    return run_commands(s, c, entry->commands.count, numbers);
}

int ra_run(store *s, int which, uint64_t *numbers) {
    if (!s) return fail(DATA_ERROR, "there is no store");
    s->applied = 0, s->is_stopping = false;
    return run_with_rows(s, &s->module->entries.at[which], numbers);
}
