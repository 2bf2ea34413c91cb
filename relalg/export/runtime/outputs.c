/* A table that a join fills. Its next rows are written aside, and replace the old ones whole. */
#include "joins.h"

static int reserve_shadows(store *s, const output_info *output, int64_t count, bool are_packed) {
    EACH(shadow, output->shadows)
        TRY(reserve(s, (array_info){1, are_packed ? &shadow->packed : &shadow->draft}, count));
    return OK;
}

/* Make room for what the first phase writes. */
int begin_output(store *s, const output_info *output, int64_t pairs) {
    if (!output->is_single) return clear_counts(s, output->counts, pairs + 1);
    TRY(reserve(s, output->counts, pairs));
    return reserve_shadows(s, output, pairs, false);
}

/* Make room for what the final phase writes. */
int count_output(store *s, const join_info *j, const output_info *output, int64_t pairs,
                 int64_t *count) {
    reset(s, output->made);
    if (output->is_single) return OK;
    *count = accumulate(s, output->counts, pairs + 1);
    if (*count > most_items(output->bytes_per_pair))
        return FAIL(DATA_ERROR, TOO_MANY_EMITS, .join = j->name,
                    .most = most_items(output->bytes_per_pair),
                    .table = s->module->tables.at[output->table].name);
    return reserve_shadows(s, output, *count, false);
}

/* Do all that can fail, so that `commit_output` cannot. */
int finish_output(store *s, const output_info *output, int64_t pairs, int64_t *count) {
    table *t = &s->tables[output->table];
    if (output->is_single && (*count = read_counter(s, output->made, MADE_COUNT)) < pairs) {
        TRY(reserve_shadows(s, output, *count, true));
        accumulate(s, output->counts, pairs);
        TRY(RUN_ITEMS(s, output->pack, pairs, .pairs = pairs, .made = *count));
    }
    return extend_ids(s, output->table, most(whole_blocks(*count), t->capacity));
}

void commit_output(store *s, const output_info *output, int64_t pairs, int64_t count) {
    const module_info *m = s->module;
    table *t = &s->tables[output->table];
    bool is_packed = output->is_single && count < pairs;
    EACH(shadow, output->shadows)
        exchange(&s->buffers[shadow->real],
                 &s->buffers[is_packed ? shadow->packed : shadow->draft]);
    int64_t first = least(count, t->count) / BLOCK * BLOCK;
    t->count = t->shape[0] = (int32_t)count, t->capacity = whole_blocks(count);
    for (int64_t p = first; p < t->capacity; p++)
        ints(t->row_ids)[p] = ints(t->positions)[p] = p < count ? (int32_t)p : NO_ROW;
    fill_masks(t, first);
    blank_keys(s, output->table, count, t->capacity);
    for (int i = 0; i < m->fields.count; i++)
        if (m->fields.at[i].table == output->table)
            s->is_complete[i] = !read_counter(s, output->made, MADE_HAS_UNSET_KEYS);
    for (int i = 0; i < m->sets.count; i++)
        if (m->sets.at[i].table == output->table && s->sets[i].count)
            s->sets[i].is_lost = true, s->sets[i].count = 0;
    rows_changed(s, output->table);
}
