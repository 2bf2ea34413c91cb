/* The part of an exported library that is the same for every module.
 *
 * A module is a constant description of tables, fields, tasks and commands. The rules for rows,
 * positions and packings are those of backends/memory.py, which the compiled tasks rely on. */
#ifndef RELALG_RUNTIME_H
#define RELALG_RUNTIME_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { BLOCK = 16, NO_ROW = -1 };
enum { OK, DATA_ERROR, KERNEL_ERROR, DEVICE_ERROR, STOPPED };

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int status_ = (call);                                                                      \
        if (status_) return status_;                                                               \
    } while (0)
#define EACH(item, list)                                                                           \
    for (__typeof__((list).at + 0) item = (list).at; item && item < (list).at + (list).count;      \
         item++)
#define LIST(type)                                                                                 \
    struct {                                                                                       \
        int count;                                                                                 \
        const type *at;                                                                            \
    }

/* The description. Every `int` that names something is its index in the module, or -1. */

typedef struct {
    const char *name;
    int axes;
    bool is_grid;
} table_info;
typedef struct {
    int table, stride, lanes;
} buffer_info;
typedef struct {
    int buffer, offset, size;
    int host_offset; /* in a value as the C program has it */
    bool is_key, is_nullable, is_bool;
    int target;
} slot_info;
typedef struct {
    const char *name;
    int table, host_size, items; /* a value is `items` of what the C program counts */
    LIST(slot_info) slots;
} field_info;
typedef struct {
    LIST(uint64_t) initial;
    LIST(slot_info) slots;
} global_info;
typedef struct {
    const char *name;
    int table;
} set_info;
typedef struct {
    int field, slot;
} key_info;
typedef struct {
    int source, target;
    LIST(key_info) keys;
} link_info;

typedef enum {
    W_COLUMN,
    W_REGISTER,
    W_ROW_IDS,
    W_MASKS,
    W_SLICES,
    W_STARTS,
    W_ENTRIES,
    W_EXTENT,
    W_PITCH,
    W_RUNS,
    W_PARTS,
    W_NOTES,
    W_TOTALS,
    W_WINDOWS,
    W_FOLDS
} word_kind;
typedef struct {
    word_kind kind;
    int index, axis;
} word_info;
typedef enum { FOLLOW, LISTS, SLICES } step_kind;
typedef struct {
    step_kind kind;
    int index, slot;
} step_info;
typedef struct {
    LIST(step_info) steps;
} path_info;
typedef struct {
    int table, stride, size;
    uint64_t neutral;
    bool is_known; /* the rows that it can reach are those at the ends of `paths` */
    LIST(path_info) paths;
} sum_info;
typedef struct {
    const char *text;
    char type;
} piece_info; /* text, then a value of this type */
typedef struct {
    int status;
    LIST(piece_info) pieces;
} site_info;
typedef int32_t function(void *words, int64_t part, int64_t parts, void *context);
typedef struct {
    const char *name;
    function *rows, *merge;
    int table, set, parameters, cost, note_size, totals_size;
    LIST(word_info) words;
    LIST(sum_info) sums;
    LIST(site_info) sites;
    LIST(int) needed_keys, changed_keys, inverses;
} task_info;

/* The bodies of a command follow it, and have `first` and `second` commands. */
typedef enum { RUN, SWAP, SWAPPED_KEYS, REPEAT, WHEN, WHILE } command_kind;
typedef struct {
    command_kind kind;
    int a, b, first, second;
    uint64_t times;
    const uint64_t *numbers;
    const char *message;
} command_info;
typedef struct {
    int parameter, table;
    bool is_nullable;
} row_info;
typedef struct {
    LIST(command_info) commands;
    LIST(row_info) rows;
} entry_info;

typedef struct {
    int width;
    int grain; /* vector instructions: less work than this is not worth another thread */
    int large; /* rows: a smaller table stays in the caches in any order */
    LIST(table_info) tables;
    LIST(buffer_info) buffers;
    LIST(field_info) fields;
    LIST(global_info) globals;
    LIST(set_info) sets;
    LIST(link_info) inverses, slicings, links;
    LIST(task_info) tasks;
    LIST(entry_info) entries;
} module_info;

/* A store. Compiled code finds memory through the address of its `data`. */

typedef struct {
    char *data;
    void *raw;
} memory;
typedef struct {
    int32_t shape[3];
    int64_t count, capacity, pitch;
    memory row_ids, masks, slices;
    int32_t *positions; /* by id */
} table;
typedef struct {
    memory starts, entries;
    bool is_current;
} lists;
typedef struct {
    memory records, windows, folds;
} sums;
typedef struct {
    uint64_t epoch;
    int64_t parts, merge_parts;
    uint64_t *words;
    memory runs, notes, totals;
    sums *sums;
} binding;
typedef struct pool pool;
typedef struct store {
    int32_t (*poll)(struct store *); /* first, since a task takes the store for its context */
    const module_info *module;
    table *tables;
    memory *buffers, *globals;
    bool **sets;       /* by id */
    bool *is_complete; /* for each field: its keys are known to be set */
    lists *lists;
    binding *bindings;
    pool *pool;
    uint64_t epoch; /* a binding of an earlier one is made again */
    bool needs_order, needs_slices;
    atomic_bool is_stopping;
} store;

static inline char *slot_at(const store *s, const slot_info *slot, char *data, int64_t position) {
    const buffer_info *b = &s->module->buffers.at[slot->buffer];
    if (b->lanes == 1) return data + position * b->stride + slot->offset;
    int64_t lane = position % BLOCK;
    return data + (position - lane) * b->stride + (int64_t)slot->offset * BLOCK + lane * slot->size;
}

static inline int32_t *key_at(const store *s, key_info key, int64_t position) {
    const slot_info *slot = &s->module->fields.at[key.field].slots.at[key.slot];
    return (int32_t *)slot_at(s, slot, s->buffers[slot->buffer].data, position);
}

static inline int32_t *ints(memory m) { return (int32_t *)m.data; }
static inline int64_t whole_blocks(int64_t n) {
    return n ? (n + BLOCK - 1) / BLOCK * BLOCK : BLOCK;
}

/* memory.c */
int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *ra_message(void);
int no_memory(void);
int allocate(memory *m, int64_t size);
void release(memory *m);

/* storage.c */
int ra_create(const module_info *module, const int32_t *sizes, int threads, store **made);
void ra_destroy(store *s);
int ra_load(store *s, int field, const void *values, size_t count);
int ra_read(store *s, int field, void *values, size_t count);
int ra_set(store *s, int global, const void *value);
int ra_get(store *s, int global, void *value);
int ra_choose(store *s, int set, const int32_t *ids, size_t count);
int check_complete(store *s, int field);
void keys_changed(store *s, int field);
void fill_masks(const table *t);

/* order.c */
int arrange(store *s);
int make_lists(store *s, int inverse);

/* binding.c */
int bind_task(store *s, int task);
void unbind_task(store *s, int task);

/* commands.c */
int ra_run(store *s, int entry, uint64_t *numbers);

/* pool.c */
int ra_pool_create(int threads, pool **made);
void ra_pool_destroy(pool *p);
int ra_pool_threads(const pool *p);
bool ra_pool_run(pool *p, function *f, void *words, int64_t parts, void *context);

#endif
