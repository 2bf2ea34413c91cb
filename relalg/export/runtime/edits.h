/* Operations, views and invariants. Their tasks and edit metadata are those of relalg/edits/. */
#ifndef RELALG_EDITS_H
#define RELALG_EDITS_H

#include "runtime.h"

/* A `records` or a `counters`, and so on, is the buffer of that array of edits/metadata.py. */
typedef struct {
    int table, records, counters, free, changed;
} allocator_info;
typedef struct {
    int source, target, shift, ends, links, build;
    watch_info watch;
} listing_info;
typedef struct {
    int status;
    const char *text;
} problem_info;
typedef struct {
    int task, table;
    array_info logs;
    LIST(problem_info) problems;
} routine_info;
typedef struct {
    int table;
    watch_info watch;
    use_info use;
    LIST(routine_info) counters;
    LIST(key_info) keys;
} view_info;
typedef struct {
    int task;
    watch_info watch;
} invariant_info;
typedef struct {
    routine_info routine;
    use_info use;
    int set, parameters;
    bool is_for_one;   /* its row comes before its parameters */
    LIST(int) resized; /* views last */
    LIST(row_info) rows;
} operation_info;
struct edits_info {
    int state, work, buckets, spread, most_spread, queue, queue_length;
    LIST(allocator_info) allocators;
    LIST(listing_info) listings;
    LIST(view_info) views;
    LIST(invariant_info) invariants;
    LIST(operation_info) operations;
};

struct edit_state {
    memory *spares; /* for each table, so that flushing it cannot run out of memory */
    moment *listed, *counted, *checked;
    int64_t room; /* in each log */
};

static inline record *records_of(const store *s, const allocator_info *allocator) {
    return (record *)s->buffers[allocator->records].data;
}

/* row_allocator.c */
const allocator_info *allocator_of(const store *s, int table);
int open_edit_phase(store *s);
int load_work(store *s, int table, const int32_t *ids, int64_t count);
int grow(store *s, const allocator_info *allocator);
bool drop_uncounted(store *s, int table);
void flush(store *s, int table);
void compact_if_sparse(store *s, int table);

#endif
