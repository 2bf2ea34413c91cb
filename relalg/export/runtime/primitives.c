/* Primitives for joins: the log that a search fills, prefix sums, grouping and sorting. */
#include "joins.h"

#include <string.h>
#include <unistd.h>

/* How many items of this size one join may have. */
int64_t most_items(int64_t size) {
    static _Atomic int64_t bytes;
    if (!bytes) {
        int64_t pages = sysconf(_SC_PHYS_PAGES);
        bytes = pages > 0 ? pages * sysconf(_SC_PAGESIZE) / LOG_MEMORY_SHARE : LOG_DEFAULT_MEMORY;
    }
    return least(bytes / size, LOG_LONGEST);
}

/* Run a search, growing the log until the results fit. They are lost if over `limit` long. */
int fill_log(store *s, const log_info *log, int64_t *wanted, int64_t limit, search *find,
             void *context, int64_t *length) {
    for (;;) {
        int64_t room = least(*wanted + LOG_LEAST_ROOM, limit);
        TRY(reserve(s, log->items, room));
        reset(s, log->length);
        TRY(find(s, context, room, limit));
        *length = (uint32_t)read_counter(s, log->length, 0);
        if (*length > limit) return OK;
        if (*length > room || room > LOG_MOST_SLACK * (*length + LOG_LEAST_ROOM))
            *wanted = *length + *length / LOG_HEADROOM;
        if (*length <= room) return OK;
    }
}

int clear_counts(store *s, array_info counts, int64_t count) {
    TRY(reserve(s, counts, count));
    memset(plane(s, counts, 0), 0, 4 * count);
    return OK;
}

/* An exclusive prefix sum, in place. It returns the sum of all. */
int64_t accumulate(store *s, array_info counts, int64_t count) {
    int32_t *each = plane(s, counts, 0);
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t own = each[i];
        each[i] = (int32_t)total, total += own;
    }
    return total;
}

int group(store *s, const sorter_info *sorter, int64_t length, int64_t bins) {
    int64_t chunk = s->module->grouping_chunk;
    int64_t chunks = most(least(length / chunk, GROUPING_MOST_CHUNKS), 1);
    int64_t shift = most(bit_length(bins - 1) - bit_length(GROUPING_BUCKETS - 1), 0);
    arguments given = {.size = (length + chunks - 1) / chunks,
                       .length = length,
                       .shift = shift,
                       .chunks = chunks,
                       .ends = chunks * GROUPING_ROW,
                       .bins = bins};
    TRY(reserve(s, sorter->grouped, length + 2 * GROUPING_MARGIN));
    TRY(reserve(s, sorter->starts, (chunks + 1) * GROUPING_ROW));
    TRY(reserve(s, sorter->ranks, length));
    TRY(reserve(s, sorter->partitioned, length));
    TRY(reserve(s, sorter->counts, bins + 1));
    reset(s, sorter->found);
    TRY(run_items(s, sorter->count, chunks, &given));
    TRY(run_items(s, sorter->sum, 1, &given));
    TRY(run_items(s, sorter->place, chunks, &given));
    TRY(run_items(s, sorter->finish, ((bins - 1) >> shift) + 1, &given));
    int32_t *firsts = plane(s, sorter->grouped, 0);
    for (int i = 0; i < GROUPING_MARGIN; i++)
        firsts[i] = firsts[GROUPING_MARGIN + read_counter(s, sorter->found, FOUND_COUNT) + i] = -1;
    return OK;
}

int sort(store *s, const sorter_info *sorter, int64_t length, int64_t bins, int64_t *count) {
    TRY(group(s, sorter, length, most(bins, 1)));
    *count = read_counter(s, sorter->found, FOUND_COUNT);
    TRY(reserve(s, sorter->sorted, *count));
    TRY(run_items(s, sorter->rank, *count, NULL));
    for (int64_t run = SORTING_TILE; run < read_counter(s, sorter->found, FOUND_LONGEST);
         run *= 2) {
        for (int i = 0; i < sorter->sorted.count; i++)
            exchange(&s->buffers[sorter->sorted.at[i]], &s->buffers[sorter->grouped.at[i]]);
        TRY(RUN_ITEMS(s, sorter->merge, *count, .run = run));
    }
    return OK;
}
