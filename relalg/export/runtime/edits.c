/* Runs operations, counts stale views again, and checks invariants. See relalg/edits/edit_phase.py.
 */
#include "edits.h"

#include <stdlib.h>
#include <string.h>

int create_edits(store *s) {
    const edits_info *info = s->module->edits;
    if (!info) return OK;
    edit_state *b = s->edits = calloc(1, sizeof *b);
    if (!b) return no_memory();
    b->room = EDIT_FIRST_ROOM;
    b->spares = calloc(s->module->tables.count, sizeof *b->spares);
    b->listed = calloc(info->listings.count + 1, sizeof(moment));
    b->counted = calloc(info->views.count + 1, sizeof(moment));
    b->checked = calloc(info->invariants.count + 1, sizeof(moment));
    return b->spares && b->listed && b->counted && b->checked ? OK : no_memory();
}

void destroy_edits(store *s) {
    edit_state *b = s->edits;
    if (!b) return;
    for (int i = 0; b->spares && i < s->module->tables.count; i++) release(&b->spares[i]);
    free(b->spares), free(b->listed), free(b->counted), free(b->checked), free(b);
}

static state *state_of(const store *s) { return (state *)s->buffers[s->module->edits->state].data; }

/* Run a routine for the rows of the work, making room as it asks. */
static int run_routine(store *s, const routine_info *routine, int64_t count, arguments given) {
    const edits_info *b = s->module->edits;
    const char *name = s->module->tasks.at[routine->task].name;
    state *at = state_of(s);
    at->cursor = at->applied = 0;
    for (;;) {
        int64_t room = s->edits->room;
        TRY(reserve(s, routine->logs, room));
        TRY(reserve(s, (array_info){1, &b->buckets}, least(room, b->most_spread) * b->spread));
        at->status = STOP_DONE, given.count = count, given.room = room;
        TRY(run_items(s, routine->task, 1, &given));
        if (at->status == STOP_DONE) return OK;
        if (at->status == STOP_PROBLEM) {
            const problem_info *problem = &routine->problems.at[at->detail];
            return FAIL(problem->status, FAILURE, .name = name, .message = problem->text);
        }
        if (at->status == STOP_TABLE_FULL) TRY(grow(s, &b->allocators.at[at->detail]));
        else if (room < EDIT_MOST_ROOM) s->edits->room *= EDIT_ROOM_GROWTH;
        else return FAIL(DEVICE_ERROR, TOO_MANY_CHANGES, .name = name);
    }
}

/* Record an edit: tasks must be bound again, but the linked lists, edited too, are still valid. */
static void keep_lists(store *s) {
    s->rearranged = now(s);
    for (int i = 0; i < s->module->edits->listings.count; i++) s->edits->listed[i] = now(s);
}

static int count_view(store *s, const view_info *view) {
    EACH(routine, view->counters) {
        int64_t count = s->tables[routine->table].count;
        TRY(load_work(s, routine->table, NULL, count));
        TRY(run_routine(s, routine, count, (arguments){0}));
    }
    return OK;
}

/* Count a view's rows again if it is stale. Those that stay keep their other fields. */
int refresh_view(store *s, int which) {
    const edits_info *b = s->module->edits;
    const view_info *view = &b->views.at[which];
    if (!has_changed(s, &view->watch, s->edits->counted[which])) return OK;
    s->edits->counted[which] = 0;
    TRY(prepare(s, &view->use));
    TRY(open_edit_phase(s));
    for (int64_t p = 0; p < s->tables[view->table].capacity; p++)
        records_of(s, allocator_of(s, view->table))[p].mark = 0;
    int status = count_view(s, view);
    bool has_dropped = !status && drop_uncounted(s, view->table);
    flush(s, view->table);
    keep_lists(s);
    for (int i = 0; has_dropped && i < b->listings.count; i++)
        if (b->listings.at[i].source == view->table) s->edits->listed[i] = 0;
    if (!status) s->edits->counted[which] = now(s);
    compact_if_sparse(s, view->table);
    return status;
}

static int broken_invariant(void) {
    char said[MESSAGE_BYTES];
    return FAIL(DATA_ERROR, BROKEN_INVARIANT, .message = strcpy(said, ra_message()));
}

/* Check the data that an operation's proof assumes. */
static int check(store *s) {
    const edits_info *b = s->module->edits;
    for (int i = 0; i < b->views.count; i++) TRY(refresh_view(s, i));
    for (int i = 0; i < b->invariants.count; i++) {
        if (!has_changed(s, &b->invariants.at[i].watch, s->edits->checked[i])) continue;
        int status = launch(s, b->invariants.at[i].task, NULL);
        if (status == KERNEL_ERROR) return broken_invariant();
        TRY(status);
        s->edits->checked[i] = now(s);
    }
    return OK;
}

/* If the last error is a FAILURE of this routine, add its row. */
static void name_row(store *s, const routine_info *routine, int status, int32_t position) {
    const char *name = s->module->tasks.at[routine->task].name;
    char said[MESSAGE_BYTES];
    strcpy(said, ra_message());
    FAIL(status, FAILURE, .name = name, .message = "");
    size_t start = strlen(ra_message());
    if (strncmp(said, ra_message(), start)) fail(status, "%s", said);
    else
        FAIL(status, FAILURE_ON_ROW, .name = name, .message = said + start,
             .row = ints(s->tables[routine->table].row_ids)[position],
             .table = s->module->tables.at[routine->table].name);
}

static int transact(store *s, const operation_info *op, const int32_t *ids, int64_t count,
                    arguments given) {
    const edits_info *b = s->module->edits;
    TRY(open_edit_phase(s));
    TRY(load_work(s, op->routine.table, ids, count));
    int status = run_routine(s, &op->routine, count, given);
    s->applied = state_of(s)->applied;
    EACH(which, op->resized) flush(s, *which);
    note_changes(s, &op->use);
    keep_lists(s);
    for (int i = 0; i < b->views.count; i++) s->edits->counted[i] = now(s);
    for (int i = 0; i < b->invariants.count; i++) s->edits->checked[i] = now(s);
    if (status && state_of(s)->cursor < count)
        name_row(s, &op->routine, status,
                 ((work *)s->buffers[b->work].data)[state_of(s)->cursor].position);
    EACH(which, op->resized) compact_if_sparse(s, *which);
    return status;
}

/* Run an operation. Rows among its numbers are ids, since the checks may move rows. */
int operate(store *s, int which, const uint64_t *numbers) {
    const operation_info *op = &s->module->edits->operations.at[which];
    TRY(check(s));
    TRY(prepare(s, &op->use));
    TRY(check_subset(s, op->set));
    uint64_t own[op->parameters + 1];
    int64_t stable_ids[op->rows.count + 1], *stable_id = stable_ids;
    memcpy(own, numbers + op->is_for_one, 8 * op->parameters);
    EACH(row, op->rows) {
        int32_t id = (int32_t)own[row->parameter];
        *stable_id++ = id;
        if (id != NO_ROW) own[row->parameter] = ints(s->tables[row->table].positions)[id];
    }
    arguments given = {.own = own, .stable_ids = stable_ids};
    if (op->is_for_one) return transact(s, op, &(int32_t){(int32_t)numbers[0]}, 1, given);
    const int32_t *ids = op->set == NONE ? NULL : ints(s->sets[op->set].ids);
    return transact(s, op, ids, members(s, op->routine.table, op->set), given);
}
