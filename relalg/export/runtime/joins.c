/* The steps of one call of a join. See relalg/joins/session.py and traversal.py. */
#include "joins.h"

#include <stdlib.h>
#include <string.h>

enum { PASSES = 3 }; /* an index's, and then those of the rows that escape it */

typedef struct {
    const join_info *info;
    const uint64_t *numbers;
    pass passes[PASSES];
    int64_t pairs, *made; /* the length of its list, and the rows of each output */
} call;

int create_joins(store *s) {
    s->joins = calloc(s->module->joins.count + 1, sizeof *s->joins);
    s->indexes = calloc(s->module->indexes.count + 1, sizeof *s->indexes);
    return s->joins && s->indexes ? OK : no_memory();
}

static int64_t rows_on(const store *s, const join_info *j, int role) {
    return members(s, j->sides[role].table, j->sides[role].set);
}

static int find_passes(store *s, const join_info *j, pass *passes) {
    int64_t queries = rows_on(s, j, j->role), targets = rows_on(s, j, !j->role);
    const strategy_info *strategy = j->strategies.at;
    if (!queries || !targets) return OK;
    if (j->indexes[0] == NONE) {
        int64_t size = SCAN_TILE; /* the sets may have grown until there are too many items */
        while (queries * ((targets + size - 1) / size) > INT32_MAX) size *= 2;
        int64_t items = strategy->is_tiled ? queries * ((targets + size - 1) / size) : queries;
        arguments walk = {.count = queries, .entries = targets, .size = size};
        passes[0] = (pass){&strategy->nest, items, targets, walk};
        return OK;
    }
    int asking = j->indexes[j->role], asked = j->indexes[!j->role];
    const index_state *query = &s->indexes[asking], *target = &s->indexes[asked];
    TRY(refresh_index(s, j->indexes[0]));
    TRY(refresh_index(s, j->indexes[1]));
    if (s->module->indexes.at[asked].grid) TRY(grid_pass(s, j, passes, &strategy));
    else TRY(tree_pass(s, asked, passes));
    if (strategy->order == IN_QUERY_ORDER) TRY(order_tree(s, asking));
    passes[0].nest = &strategy->nest, passes[0].entries = target->count;
    passes[0].queries = strategy->order == AS_MEMBERS
                            ? queries
                            : (strategy->order == IN_QUERY_ORDER ? query : target)->count;
    passes[1] = (pass){&j->escapes[0], queries, target->escaped, {.entries = target->escaped}};
    passes[2] = (pass){&j->escapes[1], targets, query->escaped, {.entries = query->escaped}};
    return OK;
}

static int gather(store *s, const join_info *j, const payload_info *payload, int64_t count,
                  moment *time) {
    bool is_stale = has_changed(s, &payload->watch, *time) || s->rearranged > *time;
    for (int role = 0; role < 2 && j->indexes[role] != NONE; role++) {
        const index_state *v = &s->indexes[j->indexes[role]];
        is_stale |= v->refreshed > *time || v->built > *time;
    }
    if (payload->task == NONE || !is_stale) return OK;
    *time = 0;
    TRY(reserve(s, payload->array, count));
    TRY(RUN_ITEMS(s, payload->task, count, .count = count));
    *time = now(s);
    return OK;
}

static int gather_all(store *s, call *c, gathering *gathered) {
    for (pass *p = c->passes; p < c->passes + PASSES; p++, gathered++) {
        if (!p->entries) p->queries = 0;
        if (!p->queries) continue;
        if (gathered->nest != p->nest) *gathered = (gathering){.nest = p->nest};
        TRY(gather(s, c->info, &p->nest->payload, p->entries, &gathered->payload));
        TRY(gather(s, c->info, &p->nest->query_payload, p->queries, &gathered->query_payload));
    }
    return OK;
}

/* See relalg/joins/filtering.py. */
static int choose_task(store *s, const pass *p, arguments given, int *task) {
    const filter_info *filter = p->nest->filter;
    float gain;
    *task = p->nest->task;
    if (!filter || p->queries < filter->least_queries) return OK;
    given.sample = most(bit_length(p->queries) - FILTER_SAMPLE_BITS - 1, 0);
    reset(s, filter->gain);
    TRY(run_items(s, filter->probe, p->queries, &given));
    memcpy(&gain, s->globals[filter->gain].data, sizeof gain);
    if (gain > 0) *task = filter->task;
    return OK;
}

/* A loop nest that searches takes the log's room and limit, and one that acts takes the phase. */
static int run_nests(store *s, const call *c, int64_t room, int64_t limit, int64_t phase) {
    for (const pass *p = c->passes; p < c->passes + PASSES; p++) {
        if (!p->queries) continue;
        arguments given = p->walk;
        given.own = c->numbers, given.room = room, given.limit = limit, given.phase = phase;
        int task;
        TRY(choose_task(s, p, given, &task));
        TRY(run_items(s, task, p->queries, &given));
    }
    return OK;
}

static int64_t old_rows(const store *s, const join_info *j) {
    return j->merge ? s->tables[j->merge->table].count : 0;
}

static int find(store *s, void *context, int64_t room, int64_t limit) {
    const call *c = context;
    TRY(run_nests(s, c, room, limit, NONE));
    return c->info->merge ? RUN_ITEMS(s, c->info->merge->list_old, old_rows(s, c->info),
                                      .room = room, .limit = limit)
                          : OK;
}

/* Sort the pairs on which the body acts, with a merge's old rows. */
static int list_pairs(store *s, call *c, join *kept) {
    const join_info *j = c->info;
    int64_t limit = most_items(j->bytes_per_pair), length;
    if (!kept->room) kept->room = old_rows(s, j) + PAIRS_PER_QUERY * c->passes[0].queries;
    TRY(fill_log(s, &j->log, &kept->room, limit, find, c, &length));
    if (length > limit) return FAIL(DATA_ERROR, TOO_MANY_PAIRS, .join = j->name, .most = limit);
    TRY(sort(s, &j->sorter, length, s->tables[j->sides[0].table].count, &c->pairs));
    if (!old_rows(s, j) || !has_changed(s, &j->merge->primary, kept->merged)) return OK;
    reset(s, j->merge->repeated);
    TRY(run_items(s, j->merge->find_repeats, c->pairs - 1, NULL));
    int32_t row = read_counter(s, j->merge->repeated, 0);
    if (row == MERGE_FOUND) return OK;
    return FAIL(DATA_ERROR, REPEATED_PRIMARY_KEY, .row = row,
                .table = s->module->tables.at[j->merge->table].name);
}

static int run_phase(store *s, const call *c, int64_t phase) {
    return RUN_ITEMS(s, c->info->act, c->pairs, .own = c->numbers, .phase = phase,
                     .pairs = c->pairs);
}

static int reset_argmins(store *s, const join_info *j) {
    EACH(argmin, j->argmins)
        TRY(run_items(s, argmin->reset, s->tables[argmin->table].capacity, NULL));
    return OK;
}

static int act_at_once(store *s, const call *c) {
    const join_info *j = c->info;
    TRY(reset_argmins(s, j));
    if (j->argmins.count) TRY(run_nests(s, c, 0, 0, PHASE_COUNT));
    TRY(run_nests(s, c, 0, 0, PHASE_TIE));
    EACH(argmin, j->argmins)
        TRY(RUN_ITEMS(s, argmin->finish, s->tables[argmin->table].capacity, .own = c->numbers));
    return OK;
}

static int act_on_list(store *s, call *c) {
    const join_info *j = c->info;
    const output_info *outputs = j->outputs.at;
    EACH(output, j->outputs) TRY(begin_output(s, output, c->pairs));
    TRY(reset_argmins(s, j));
    if (j->has_phases) TRY(run_phase(s, c, PHASE_COUNT));
    if (j->argmins.count) TRY(run_phase(s, c, PHASE_TIE));
    for (int i = 0; i < j->outputs.count; i++)
        TRY(count_output(s, j, &outputs[i], c->pairs, &c->made[i]));
    TRY(run_phase(s, c, PHASE_FINAL));
    for (int i = 0; i < j->outputs.count; i++)
        TRY(finish_output(s, &outputs[i], c->pairs, &c->made[i]));
    for (int i = 0; i < j->outputs.count; i++) commit_output(s, &outputs[i], c->pairs, c->made[i]);
    return OK;
}

int run_join(store *s, int which, const uint64_t *numbers) {
    const join_info *j = &s->module->joins.at[which];
    join *kept = &s->joins[which];
    int64_t made[j->outputs.count + 1];
    call c = {.info = j, .numbers = numbers, .made = made};
    TRY(prepare(s, &j->use));
    TRY(check_subset(s, j->sides[0].set));
    TRY(check_subset(s, j->sides[1].set));
    TRY(find_passes(s, j, c.passes));
    TRY(gather_all(s, &c, kept->gathered));
    if (j->act != NONE) TRY(list_pairs(s, &c, kept));
    int status = j->act == NONE ? act_at_once(s, &c) : act_on_list(s, &c);
    note_changes(s, &j->use);
    if (!status) kept->merged = now(s);
    return status;
}
