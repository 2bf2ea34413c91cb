/* Divides a task's rows among threads, and makes its scratch memory and its argument words.
 * Every scatter goes by copies. See backends/cpu/launch.py and schedule.py. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

enum { MERGE_GRAIN = 256, LONGEST_RUN = 256, SMALL = 1 << 16, MOST_COPIES = 8 };
enum { BASE, FIRST, STOP, IDLE, WINDOW_WORDS };

typedef struct {
    uint32_t first, stop, mask;
} run;
typedef struct {
    int64_t first, stop;
} span;

void unbind_task(store *s, int task) {
    binding *b = &s->bindings[task];
    for (int i = 0; b->sums && i < s->module->tasks.at[task].sums.count; i++)
        release(&b->sums[i].records), release(&b->sums[i].windows), release(&b->sums[i].folds);
    release(&b->runs), release(&b->notes), release(&b->totals);
    free(b->sums), free(b->words);
    *b = (binding){0};
}

static uint32_t mask_of(const store *s, const task_info *task, int64_t block) {
    const table *t = &s->tables[task->table];
    uint32_t mask = ((uint16_t *)t->masks.data)[block];
    for (int lane = 0; task->set >= 0 && lane < BLOCK; lane++)
        if (mask >> lane & 1 && !s->sets[task->set][ints(t->row_ids)[block * BLOCK + lane]])
            mask ^= 1u << lane;
    return mask;
}

/* First each part's range of runs, and then the runs. */
static int divide(const store *s, const task_info *task, binding *b, int64_t blocks) {
    const table *t = &s->tables[task->table];
    TRY(allocate(&b->runs, (b->parts + blocks) * sizeof(run)));
    run *runs = (run *)b->runs.data;
    int64_t count = b->parts, block = 0, taken = 0;
    for (int64_t part = 0; part < b->parts; part++) {
        runs[part].first = (uint32_t)count;
        for (; taken < (part + 1) * blocks / b->parts; block++) {
            uint32_t mask = mask_of(s, task, block);
            if (!mask) continue;
            run *last = &runs[count - 1];
            bool breaks = (t->pitch ? block % (t->pitch / BLOCK) : block) % LONGEST_RUN == 0;
            if (breaks || count == runs[part].first || last->stop != block || last->mask != mask)
                runs[count++] = (run){(uint32_t)block, (uint32_t)block + 1, mask};
            else last->stop++;
            taken++;
        }
        runs[part].stop = (uint32_t)count;
    }
    return OK;
}

static void reach(const store *s, const step_info *step, int steps, int64_t position, span *found) {
    if (position == NO_ROW) return;
    if (!steps) {
        if (position < found->first) found->first = position;
        if (position >= found->stop) found->stop = position + 1;
    } else if (step->kind == FOLLOW) {
        reach(s, step + 1, steps - 1, *key_at(s, (key_info){step->index, step->slot}, position),
              found);
    } else if (step->kind == LISTS) {
        const lists *holders = &s->lists[step->index];
        for (int32_t i = ints(holders->starts)[position]; i < ints(holders->starts)[position + 1];
             i++)
            reach(s, step + 1, steps - 1, ints(holders->entries)[i], found);
    } else {
        const table *source = &s->tables[step->index];
        const int32_t *starts = ints(source->slices) + position / BLOCK;
        for (int64_t p = (int64_t)starts[0] * BLOCK + position % BLOCK;
             p < (int64_t)starts[1] * BLOCK; p += BLOCK)
            if (ints(source->row_ids)[p] != NO_ROW) reach(s, step + 1, steps - 1, p, found);
    }
}

/* The whole blocks that one part may reduce into. */
static span window_of(const store *s, const sum_info *sum, const run *runs, int64_t part) {
    span found = {s->tables[sum->table].capacity, 0};
    if (!sum->is_known) return (span){0, found.first};
    for (const run *r = runs + runs[part].first; r < runs + runs[part].stop; r++)
        for (int64_t p = (int64_t)r->first * BLOCK; p < (int64_t)r->stop * BLOCK; p++)
            if (r->mask >> p % BLOCK & 1)
                EACH(path, sum->paths) reach(s, path->steps.at, path->steps.count, p, &found);
    return found.stop ? (span){found.first / BLOCK * BLOCK, whole_blocks(found.stop)}
                      : (span){0, 0};
}

/* Give how many rows the windows have between them. */
static int find_windows(const store *s, const sum_info *sum, const binding *b, sums *kept,
                        int64_t *rows) {
    TRY(allocate(&kept->windows, 8 * WINDOW_WORDS * b->parts));
    int64_t (*windows)[WINDOW_WORDS] = (void *)kept->windows.data;
    *rows = 0;
    for (int64_t part = 0; part < b->parts; part++) {
        span window = window_of(s, sum, (const run *)b->runs.data, part);
        windows[part][FIRST] = window.first,
        windows[part][STOP] = windows[part][IDLE] = window.stop;
        *rows += window.stop - window.first;
    }
    return OK;
}

static int make_records(const sum_info *sum, const binding *b, sums *kept, int64_t *blocks) {
    int64_t (*windows)[WINDOW_WORDS] = (void *)kept->windows.data, rows = 0;
    span all = {INT64_MAX, 0};
    for (int64_t part = 0; part < b->parts; part++)
        rows += windows[part][STOP] - windows[part][FIRST] + BLOCK;
    TRY(allocate(&kept->records, rows * sum->stride));
    TRY(allocate(&kept->folds, 8 * WINDOW_WORDS * (b->parts + 1)));
    for (int64_t at = 0; sum->neutral && at < rows * sum->stride; at += sum->size)
        memcpy(kept->records.data + at, &sum->neutral, sum->size);
    for (int64_t part = 0, start = 0; part < b->parts; part++) {
        int64_t *window = windows[part];
        window[BASE] =
            (int64_t)(intptr_t)kept->records.data + (start - window[FIRST]) * sum->stride;
        start += window[STOP] - window[FIRST] + BLOCK;
        if (window[FIRST] < window[STOP] && window[FIRST] < all.first) all.first = window[FIRST];
        if (window[STOP] > all.stop) all.stop = window[STOP];
    }
    int64_t head[WINDOW_WORDS] = {b->parts, all.stop ? all.first : 0, all.stop, 0};
    memcpy(kept->folds.data, head, sizeof head);
    memcpy(kept->folds.data + sizeof head, windows, sizeof head * b->parts);
    *blocks += (head[STOP] - head[FIRST]) / BLOCK;
    return OK;
}

/* Halve the parts until their copies of a large table take little more memory than the table. */
static int share(const store *s, const task_info *task, binding *b, int64_t blocks) {
    for (bool is_affordable = false; !is_affordable;) {
        TRY(divide(s, task, b, blocks));
        is_affordable = true;
        for (int i = 0; i < task->sums.count; i++) {
            int64_t rows, size = s->tables[task->sums.at[i].table].capacity;
            TRY(find_windows(s, &task->sums.at[i], b, &b->sums[i], &rows));
            is_affordable &= b->parts <= 2 || rows <= (size <= SMALL ? MOST_COPIES : 2) * size;
        }
        if (!is_affordable) b->parts = (b->parts + 1) / 2;
    }
    int64_t merged = 0;
    for (int i = 0; i < task->sums.count; i++)
        TRY(make_records(&task->sums.at[i], b, &b->sums[i], &merged));
    merged /= MERGE_GRAIN;
    b->merge_parts = !task->sums.count && !task->totals_size ? 0
                     : merged < 1                            ? 1
                     : merged < b->parts                     ? merged
                                                             : b->parts;
    return OK;
}

static uint64_t word_of(store *s, binding *b, const word_info *word) {
    int i = word->index;
    switch (word->kind) {
    case W_COLUMN: return (uintptr_t)&s->buffers[i].data;
    case W_REGISTER: return (uintptr_t)&s->globals[i].data;
    case W_ROW_IDS: return (uintptr_t)&s->tables[i].row_ids.data;
    case W_MASKS: return (uintptr_t)&s->tables[i].masks.data;
    case W_SLICES: return (uintptr_t)&s->tables[i].slices.data;
    case W_STARTS: return (uintptr_t)&s->lists[i].starts.data;
    case W_ENTRIES: return (uintptr_t)&s->lists[i].entries.data;
    case W_EXTENT: return s->tables[i].shape[word->axis];
    case W_PITCH: return s->tables[i].pitch;
    case W_RUNS: return (uintptr_t)&b->runs.data;
    case W_PARTS: return b->parts;
    case W_NOTES: return (uintptr_t)&b->notes.data;
    case W_TOTALS: return (uintptr_t)&b->totals.data;
    case W_WINDOWS: return (uintptr_t)&b->sums[i].windows.data;
    case W_FOLDS: return (uintptr_t)&b->sums[i].folds.data;
    }
    return 0;
}

int bind_task(store *s, int which) {
    const task_info *task = &s->module->tasks.at[which];
    binding *b = &s->bindings[which];
    unbind_task(s, which);
    int64_t blocks = 0;
    for (int64_t block = 0; block < s->tables[task->table].capacity / BLOCK; block++)
        blocks += mask_of(s, task, block) != 0;
    b->parts = blocks * task->cost / s->module->grain;
    if (b->parts > blocks) b->parts = blocks;
    if (b->parts > ra_pool_threads(s->pool)) b->parts = ra_pool_threads(s->pool);
    if (b->parts < 1) b->parts = 1;
    b->words = calloc(task->parameters + task->words.count + 1, 8);
    b->sums = calloc(task->sums.count + 1, sizeof *b->sums);
    if (!b->words || !b->sums) return no_memory();
    TRY(share(s, task, b, blocks));
    TRY(allocate(&b->notes, b->parts * task->note_size));
    TRY(allocate(&b->totals, b->parts * task->totals_size));
    for (int i = 0; i < task->words.count; i++)
        b->words[task->parameters + i] = word_of(s, b, &task->words.at[i]);
    b->epoch = s->epoch;
    return OK;
}
