/* Records when data changes, and brings what is derived from it up to date before a step. */
#include "runtime.h"

static int check_complete(store *s, int field) {
    const field_info *f = &s->module->fields.at[field];
    const table *t = &s->tables[f->table];
    for (int slot = 0; slot < f->slots.count; slot++)
        if (f->slots.at[slot].is_key && !f->slots.at[slot].is_nullable)
            for (int64_t id = 0; id < t->count; id++)
                if (*key_at(s, (key_info){field, slot}, ints(t->positions)[id]) == NO_ROW)
                    return FAIL(DATA_ERROR, UNSET_KEY, .field = f->name, .row = id);
    s->is_complete[field] = true;
    return OK;
}

/* Bring a view up to date, or put a join's output back in the order of its ids. */
int ready_table(store *s, int which) {
    const table_info *info = &s->module->tables.at[which];
    if (info->view != NONE) return refresh_view(s, info->view);
    return info->is_output && s->tables[which].is_shuffled ? close_holes(s, which, true) : OK;
}

/* The same, at the start of a load, a read or the like. It first forgets any earlier stop. */
int visit_table(store *s, int which) {
    s->is_stopping = false;
    return ready_table(s, which);
}

int prepare(store *s, const use_info *use) {
    EACH(which, use->tables) TRY(ready_table(s, *which));
    EACH(field, use->needed_keys)
        if (!s->is_complete[*field]) TRY(check_complete(s, *field));
    if (s->needs_order || s->needs_slices) TRY(arrange(s));
    EACH(inverse, use->inverses) TRY(make_csr(s, *inverse));
    return OK;
}

void note_changes(store *s, const use_info *use) {
    EACH(field, use->changed_fields) field_changed(s, *field);
    EACH(global, use->changed_globals) s->global_times[*global] = now(s);
}

void field_changed(store *s, int field) {
    const module_info *m = s->module;
    s->field_times[field] = now(s);
    for (int i = 0; i < m->inverses.count; i++)
        EACH(key, m->inverses.at[i].keys) s->csrs[i].is_current &= key->field != field;
    EACH(slicing, m->slicings) s->needs_slices |= slicing->keys.at[0].field == field;
}

void rows_changed(store *s, int which) {
    const module_info *m = s->module;
    s->tables[which].resized = now(s);
    for (int i = 0; i < m->fields.count; i++)
        if (m->fields.at[i].table == which) field_changed(s, i);
    for (int i = 0; i < m->inverses.count; i++)
        if (m->inverses.at[i].target == which) s->csrs[i].is_current = false;
    EACH(slicing, m->slicings) s->needs_slices |= slicing->target == which;
}

bool has_changed(const store *s, const watch_info *watch, moment since) {
    bool found = !since;
    EACH(which, watch->tables) found |= s->tables[*which].resized > since;
    EACH(field, watch->fields) found |= s->field_times[*field] > since;
    EACH(global, watch->globals) found |= s->global_times[*global] > since;
    EACH(set, watch->sets) found |= s->sets[*set].chosen > since;
    return found;
}
