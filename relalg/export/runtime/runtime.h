/* The part of an exported library that is the same for every module.
 *
 * The rules for rows, positions and packings are those of backends/memory.py, which the compiled
 * tasks rely on. */
#ifndef RELALG_RUNTIME_H
#define RELALG_RUNTIME_H

#include "description.h"

#include <stdatomic.h>
#include <stddef.h>

/* Fail with a message of staging/messages.py, given its fields by name. */
#define FAIL(status, message, ...) fail_##message(status, (message##_fields){__VA_ARGS__})
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int status_ = (call);                                                                      \
        if (status_) return status_;                                                               \
    } while (0)

/* A store. Compiled code finds memory through the address of its `data`. */

typedef struct {
    char *data;
    void *raw;
    int64_t size;
} memory;
typedef uint64_t moment; /* a time on the store's logical clock; 0 means never */
typedef struct {
    int32_t shape[3];
    int64_t count, capacity, pitch, plane;
    memory row_ids, masks, slices;
    memory positions; /* by id */
    moment resized;   /* when rows last came or went */
    bool is_shuffled; /* its rows may be out of the order of their ids */
} table;
typedef struct {
    memory ids; /* ascending */
    int64_t count;
    moment chosen;
    bool is_lost; /* one of its rows has gone */
} subset;
typedef struct {
    memory starts, entries;
    memory index[INDEX_ENTRIES + 1];
    memory copies[2 * MOST_COPIES]; /* for the index, and then for the CSR */
    moment copied;
    bool is_current;
} csr;
typedef struct {
    memory records, windows, folds, dirty;
} sums;
typedef struct {
    moment made;
    int64_t blocks, parts, merge_parts;
    int64_t threads, scheduled; /* what an elastic task was last worth, and its positions then */
    uint64_t *words;
    int64_t hubs; /* the blocks that start every part. If there are any, the last part waits */
    memory runs, failures, partials, pieces;
    int64_t chunks, columns; /* how `tile_runs` is cut */
    memory tile_runs;
    sums *sums;
} binding;
typedef struct pool pool;
typedef struct join join;
typedef struct index_state index_state;
typedef struct edit_state edit_state;
typedef struct store {
    int32_t (*poll)(struct store *); /* first, since a task takes the store for its context */
    const module_info *module;
    table *tables;
    memory *buffers, *globals;
    subset *sets;
    bool *is_complete; /* for each field: its keys are known to be set */
    csr *csrs;
    binding *bindings;
    memory tile;
    pool *pool;
    join *joins;
    index_state *indexes;
    edit_state *edits;
    moment clock, *field_times, *global_times;
    moment rearranged; /* when rows last moved, or keys were loaded or edited */
    int64_t applied;   /* the transactions of the last operation */
    bool needs_order, needs_slices;
    atomic_bool is_stopping;
} store;

static inline char *slot_at(const store *s, const slot_info *slot, char *data, int64_t position) {
    const buffer_info *b = &s->module->buffers.at[slot->buffer];
    if (b->lanes == 1) return data + position * b->stride + slot->offset;
    if (b->lanes == PLANAR)
        return data + slot->offset * s->tables[b->table].plane + position * slot->size;
    int64_t lane = position % BLOCK;
    return data + (position - lane) * b->stride + (int64_t)slot->offset * BLOCK + lane * slot->size;
}

static inline int32_t *key_at(const store *s, key_info key, int64_t position) {
    const slot_info *slot = &s->module->fields.at[key.field].slots.at[key.slot];
    return (int32_t *)slot_at(s, slot, s->buffers[slot->buffer].data, position);
}

static inline int32_t *ints(memory m) { return (int32_t *)m.data; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline void exchange(memory *a, memory *b) {
    memory held = *a;
    *a = *b, *b = held;
}
static inline run run_of(int64_t first, int64_t stop, uint32_t mask) {
    return (run){.first = (uint32_t)first, .stop = (uint32_t)stop, .mask = mask};
}
static inline moment now(store *s) { return ++s->clock; }
static inline int64_t whole_blocks(int64_t n) {
    return n ? (n + BLOCK - 1) / BLOCK * BLOCK : BLOCK;
}

/* memory.c */
enum { MESSAGE_BYTES = 1024 };
const char *ra_message(void);
int no_memory(void);
int allocate(memory *m, int64_t size);
int make_room(memory *m, int64_t size);
int extend(memory *m, int64_t size);
void release(memory *m);

/* storage.c */
int ra_create(const module_info *module, const int32_t *sizes, int threads, store **made);
void ra_destroy(store *s);
int ra_load(store *s, int field, const void *values, size_t count);
int ra_read(store *s, int field, void *values, size_t count);
int ra_set(store *s, int global, const void *value);
int ra_get(store *s, int global, void *value);
int ra_count(store *s, int table, int32_t *count);
void fill_masks(const table *t, int64_t first);
int extend_ids(store *s, int table, int64_t capacity);
void blank_keys(const store *s, int table, int64_t first, int64_t stop);

/* subsets.c */
int ra_choose(store *s, int set, const int32_t *ids, size_t count);
int check_subset(const store *s, int set);
int64_t members(const store *s, int table, int set);

/* versions.c */
int ready_table(store *s, int table);
int visit_table(store *s, int table);
int prepare(store *s, const use_info *use);
void note_changes(store *s, const use_info *use);
void field_changed(store *s, int field);
void rows_changed(store *s, int table);
bool has_changed(const store *s, const watch_info *watch, moment since);

/* order.c */
int arrange(store *s);
int close_holes(store *s, int table, bool by_id);
int make_csr(store *s, int inverse);

/* balance.c */
int64_t turns_in(const store *s, const task_info *task, int64_t block);
int balance(const store *s, const task_info *task, binding *b, const uint16_t *masks);

/* binding.c */
int bind_task(store *s, int task);
int bind_items(store *s, int task, int64_t count);
void unbind_task(store *s, int task);

/* launch.c */
int launch(store *s, int task, const uint64_t *numbers);
int run_items(store *s, int task, int64_t count, const arguments *given);
#define RUN_ITEMS(s, task, count, ...) run_items(s, task, count, &(arguments){__VA_ARGS__})
int stopped(void);
int reserve(store *s, array_info array, int64_t count);
void reset(store *s, int global);
static inline int32_t read_counter(const store *s, int global, int slot) {
    return ints(s->globals[global])[2 * slot];
}

/* commands.c */
void swap(store *s, const command_info *c);
int run_commands(store *s, const command_info *commands, int count, const uint64_t *numbers);
int ra_run(store *s, int entry, uint64_t *numbers);

/* tiling.c */
int run_tiles(store *s, const command_info *repeat, uint64_t *done);
int64_t positions_in_plane(const store *s, int table);
int order_in_strips(const store *s, const task_info *task, binding *b);
int cut_for_tiles(store *s, int task, int64_t chunks, int64_t columns);
function ra_wavefront; /* from backends/cpu/runtime/wavefront.py */

/* joins.c */
int create_joins(store *s);
int run_join(store *s, int join, const uint64_t *numbers);

/* edits.c */
int create_edits(store *s);
void destroy_edits(store *s);
int refresh_view(store *s, int view);
int operate(store *s, int operation, const uint64_t *numbers);

/* pool.c */
int ra_pool_create(int threads, pool **made);
void ra_pool_destroy(pool *p);
int ra_pool_threads(const pool *p);
bool ra_pool_run(pool *p, function *f, void *words, int64_t parts, void *context);

#endif
