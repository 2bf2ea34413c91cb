/* Joins. Their tasks are those of relalg/joins/, spatial/ and primitives/, which give the reasons.
 */
#ifndef RELALG_JOINS_H
#define RELALG_JOINS_H

#include "runtime.h"

typedef struct {
    array_info items;
    int length; /* a counter */
} log_info;
typedef struct {
    array_info grouped, sorted, counts, starts, ranks, partitioned;
    int found; /* a counter */
    int count, sum, place, finish, rank, merge;
} sorter_info;
typedef struct {
    int table, set;
} side_info;

/* One way to put a spatial hash's rows in bins. */
typedef struct {
    bool is_dense, is_corner;
    int first, second; /* list and enter the corners, or count and place the cells */
    array_info entries;
} plan_info;
typedef struct {
    int axes, bins;
    bool is_range;
    array_info corners;
    LIST(plan_info) plans;
} grid_info;
typedef struct {
    int axes, real_size, wear_counter;
    array_info samples, codes, leaves, nodes;
    int sample, encode, keep_order, wear, fit_leaves, fit;
} tree_info;
struct index_info {
    const char *name;
    side_info side;
    watch_info watch;
    int describe, seen, list_escaped;
    array_info described, escaped;
    log_info log;
    sorter_info sorter;
    const grid_info *grid;
    const tree_info *tree;
};

typedef struct {
    int task;
    array_info array;
    watch_info watch;
} payload_info;
typedef struct {
    int probe, task, gain, least_queries;
} filter_info;
typedef struct {
    int task;
    payload_info payload, query_payload;
    const filter_info *filter; /* another way to run it, where a probe finds a gain */
} nest_info;
/* A loop nest through an index. Of a join's strategies, the first that suits the data is taken. */
typedef enum { AS_MEMBERS, IN_QUERY_ORDER, IN_TARGET_ORDER } query_order;
typedef struct {
    nest_info nest;
    query_order order;
    bool is_tiled; /* a scan, in which a query has an item for each tile of the entries */
    bool is_packed; /* one loop takes all the lines of a window, of at most three cells a side */
    int plan, least_bins;
    int compare, differs; /* for a loop nest that meets a point and its range from one end */
} strategy_info;

typedef struct {
    int real, draft, packed;
} shadow_info;
typedef struct {
    int table, bytes_per_pair, made, pack;
    bool is_single;
    array_info counts;
    LIST(shadow_info) shadows;
} output_info;
typedef struct {
    int table, list_old, find_repeats, repeated;
    watch_info primary;
} merge_info;
typedef struct {
    int reset, finish, table;
} argmin_info;
struct join_info {
    const char *name;
    use_info use;
    side_info sides[2];
    int parameters, role, indexes[2]; /* the role is that of the side which queries */
    LIST(strategy_info) strategies;
    nest_info escapes[2]; /* of the target's rows, and of the query's */
    bool has_phases;
    LIST(argmin_info) argmins;
    int act, bytes_per_pair; /* with no `act`, its loop nests act at once */
    log_info log;
    sorter_info sorter;
    LIST(output_info) outputs;
    const merge_info *merge;
};

struct index_state {
    moment refreshed, built;
    int64_t escaped, count, room; /* `count` is of its entries, and `room` is its log's */
    struct {
        int plan;
        double cells;
        int64_t low[MOST_AXES], high[MOST_AXES], spans[MOST_AXES];
        int64_t origin[MOST_AXES], sizes[MOST_AXES], bins;
        bool is_corner, is_even, has_margin;
    } grid;
    struct {
        moment sorted, ordered;
        double fresh_wear;
    } tree;
};
typedef struct {
    const nest_info *nest;
    moment payload, query_payload;
} gathering;
struct join {
    int64_t room;
    moment merged;
    gathering gathered[3];
};

/* A loop nest, with its numbers. */
typedef struct {
    const nest_info *nest;
    int64_t queries, entries;
    arguments walk;
} pass;

static inline int bit_length(int64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }
static inline int32_t *plane(const store *s, array_info array, int slot) {
    return ints(s->buffers[array.at[slot]]);
}

/* primitives.c */
typedef int search(store *s, void *context, int64_t room, int64_t limit);
int64_t most_items(int64_t size);
int fill_log(store *s, const log_info *log, int64_t *room, int64_t limit, search *find,
             void *context, int64_t *length);
int clear_counts(store *s, array_info counts, int64_t count);
int64_t accumulate(store *s, array_info counts, int64_t count);
int group(store *s, const sorter_info *sorter, int64_t length, int64_t bins);
int sort(store *s, const sorter_info *sorter, int64_t length, int64_t bins, int64_t *count);

/* index_state.c */
int refresh_index(store *s, int which);

/* grids.c */
int read_cells(store *s, const index_info *info, index_state *found);
int grid_pass(store *s, const join_info *j, pass *found, const strategy_info **strategy);

/* trees.c */
int order_tree(store *s, int which);
int tree_pass(store *s, int which, pass *found);

/* outputs.c */
int begin_output(store *s, const output_info *output, int64_t pairs);
int count_output(store *s, const join_info *j, const output_info *output, int64_t pairs,
                 int64_t *count);
int finish_output(store *s, const output_info *output, int64_t pairs, int64_t *count);
void commit_output(store *s, const output_info *output, int64_t pairs, int64_t count);

#endif
