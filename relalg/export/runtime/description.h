/* A module, as constant data. Every `int` that names something is its index there, or NONE. */
#ifndef RELALG_DESCRIPTION_H
#define RELALG_DESCRIPTION_H

#include "generated.h" /* written by ../_generated.py */

#include <stdbool.h>
#include <stdint.h>

#define EACH(item, list)                                                                           \
    for (__typeof__((list).at + 0) item = (list).at; item && item < (list).at + (list).count;      \
         item++)
#define LIST(type)                                                                                 \
    struct {                                                                                       \
        int count;                                                                                 \
        const type *at;                                                                            \
    }

enum { ITEMS = NONE - 1, TASKS = NONE - 2 }; /* in place of a table, for relalg's own programs */

typedef struct {
    const char *name;
    int axes;
    bool is_grid, wraps, columns_wrap; /* along its first axis, and its second */
    bool is_output; /* joins replace an output's rows, which lie in the order of their ids */
    int view;
} table_info;
typedef struct {
    int table, stride, lanes; /* scratch has no table */
    bool is_edit_metadata;    /* it holds no field, but its items move with their rows */
} buffer_info;
typedef LIST(int) array_info; /* the buffers of a scratch array */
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
    int form;       /* of a slicing */
    bool has_index; /* an inverse has a sliced index too */
    LIST(key_info) index_copies, csr_copies; /* the slots that it keeps in each order */
} link_info;
typedef struct {
    LIST(int) tables, fields, globals, sets;
} watch_info; /* what something is derived from */
typedef struct {
    LIST(int) tables, needed_keys, inverses, changed_fields, changed_globals;
} use_info; /* what must be current before a step, and what the step changes */

typedef struct {
    int kind; /* a W_ or an OWN_ */
    int index, axis;
} word_info;
typedef enum { FOLLOW, CSR, SLICES } step_kind;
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
    int deposits;  /* by each row; or 0 if its code cannot keep dirty flags */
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
/* What the runtime gives the library's own programs. Each takes those that it has named in Python,
 * in an order that only its `pack` knows. */
typedef struct {
    const uint64_t *own; /* the user's numbers, for the parameters that have no name */
    const int64_t *stable_ids;
    int64_t count, room, limit, phase, pairs, made, entries;       /* edits and joins */
    int64_t sample;                                                /* their filters */
    int64_t size, length, shift, chunks, ends, bins, run;          /* sorting */
    int64_t step, level, depth, end;                               /* trees */
    uint64_t centre[MOST_AXES], scale;                             /* the bits of floats */
    int64_t origin[MOST_AXES], sizes[MOST_AXES], spans[MOST_AXES]; /* grids */
    int64_t offset, offsets[MOST_AXES], steps[MOST_LINES];
} arguments;
typedef int32_t function(void *words, int64_t part, int64_t parts, void *context);
typedef struct {
    const char *name;
    function *rows, *merge;
    void (*pack)(uint64_t *words, const arguments *given); /* a kernel has none */
    int table, set, parameters, cost, failure_size, partials_size;
    LIST(word_info) words;
    LIST(sum_info) sums;
    LIST(site_info) sites;
    LIST(step_info) queries; /* of the own row, on keys that no kernel changes */
    int piece_size;
    bool is_uneven;
    bool is_elastic; /* it runs for the first so many positions, a different number each time */
    bool is_serial;
    int window, window_lines; /* see backends/cpu/runtime/strips.py */
    use_info use;
} task_info;

/* The bodies of a command follow it, and have `first` and `second` commands. A REPEAT that can be
 * tiled has the least thickness of a chunk in `a`, and in `b` that of a column, or 0 for none. */
typedef enum { RUN, JOIN, OPERATE, SWAP, SWAPPED_FIELDS, REPEAT, WHEN, WHILE } command_kind;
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

typedef struct join_info join_info;
typedef struct index_info index_info;
typedef struct edits_info edits_info;
typedef struct {
    int width;
    int grain;          /* vector instructions: less work than this is not worth another thread */
    int large;          /* rows: a smaller table stays in the caches in any order */
    int grouping_chunk; /* items: the least that is worth a task */
    bool always_reorders, always_tiles; /* for tests: whether it pays or not */
    LIST(table_info) tables;
    LIST(buffer_info) buffers;
    LIST(field_info) fields;
    LIST(global_info) globals;
    LIST(set_info) sets;
    LIST(link_info) inverses, slicings, links;
    LIST(task_info) tasks;
    LIST(entry_info) entries;
    LIST(join_info) joins;
    LIST(index_info) indexes;
    const edits_info *edits;
} module_info;

#endif
