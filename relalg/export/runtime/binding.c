/* Divides a task's rows among threads, and makes its scratch memory and its argument words.
 * Every scatter goes by copies. See backends/cpu/runtime/launch.py and schedule.py. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t first, stop;
} span;

void unbind_task(store *s, int task) {
    binding *b = &s->bindings[task];
    for (int i = 0; b->sums && i < s->module->tasks.at[task].sums.count; i++) {
        sums *kept = &b->sums[i];
        release(&kept->records), release(&kept->windows), release(&kept->folds);
        release(&kept->dirty);
    }
    release(&b->runs), release(&b->failures), release(&b->partials), release(&b->pieces);
    release(&b->tile_runs);
    free(b->sums), free(b->words);
    *b = (binding){0};
}

/* First each part's range of runs, and then the runs. */
static int divide(binding *b, const uint16_t *masks, int64_t blocks) {
    TRY(allocate(&b->runs, (b->parts + blocks) * sizeof(run)));
    run *runs = (run *)b->runs.data;
    int64_t count = b->parts, block = 0, taken = 0;
    for (int64_t part = 0; part < b->parts; part++) {
        runs[part].first = (uint32_t)count;
        for (; taken < (part + 1) * blocks / b->parts; block++) {
            uint32_t mask = masks[block];
            if (!mask) continue;
            run *last = &runs[count - 1];
            bool breaks = block % LONGEST_RUN == 0;
            if (breaks || count == runs[part].first || last->stop != block || last->mask != mask)
                runs[count++] = run_of(block, block + 1, mask);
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
    } else if (step->kind == CSR) {
        const csr *referrers = &s->csrs[step->index];
        const int32_t *starts = ints(referrers->starts);
        for (int32_t i = starts[position]; i < starts[position + 1]; i++)
            reach(s, step + 1, steps - 1, ints(referrers->entries)[i], found);
    } else {
        const table *source = &s->tables[step->index];
        const int32_t *words = ints(source->slices) + position / BLOCK * TAILED_WORDS;
        int lane = position % BLOCK;
        for (int64_t p = words[0] + lane; p < words[1]; p += BLOCK)
            if (ints(source->row_ids)[p] != NO_ROW) reach(s, step + 1, steps - 1, p, found);
        for (int64_t p = words[1 + lane]; p < words[2 + lane]; p++)
            reach(s, step + 1, steps - 1, p, found);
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
        windows[part][WINDOW_FIRST] = window.first,
        windows[part][WINDOW_STOP] = windows[part][WINDOW_IDLE] = window.stop;
        *rows += window.stop - window.first;
    }
    return OK;
}

static int make_records(const sum_info *sum, const binding *b, sums *kept, int64_t *blocks) {
    int64_t (*windows)[WINDOW_WORDS] = (void *)kept->windows.data, rows = 0;
    span all = {INT64_MAX, 0};
    for (int64_t part = 0; part < b->parts; part++)
        rows += windows[part][WINDOW_STOP] - windows[part][WINDOW_FIRST] + BLOCK;
    TRY(allocate(&kept->records, rows * sum->stride));
    TRY(allocate(&kept->folds, 8 * WINDOW_WORDS * (b->parts + 1)));
    for (int64_t at = 0; sum->neutral && at < rows * sum->stride; at += sum->size)
        memcpy(kept->records.data + at, &sum->neutral, sum->size);
    for (int64_t part = 0, start = 0; part < b->parts; part++) {
        int64_t *window = windows[part];
        window[WINDOW_BASE] =
            (int64_t)(intptr_t)kept->records.data + (start - window[WINDOW_FIRST]) * sum->stride;
        start += window[WINDOW_STOP] - window[WINDOW_FIRST] + BLOCK;
        if (window[WINDOW_FIRST] < window[WINDOW_STOP] && window[WINDOW_FIRST] < all.first)
            all.first = window[WINDOW_FIRST];
        if (window[WINDOW_STOP] > all.stop) all.stop = window[WINDOW_STOP];
    }
    if (sum->deposits && SCATTER_SPARSE * sum->deposits * b->blocks * BLOCK < rows) {
        int64_t length = all.stop / SCATTER_DIRTY_ROWS + SCATTER_DIRTY_READ + 1;
        TRY(allocate(&kept->dirty, b->parts * length));
        for (int64_t part = 0; part < b->parts; part++)
            windows[part][WINDOW_DIRTY] = (int64_t)(intptr_t)kept->dirty.data + part * length;
    }
    int64_t head[WINDOW_WORDS] = {[WINDOW_BASE] = b->parts,
                                  [WINDOW_FIRST] = all.stop ? all.first : 0,
                                  [WINDOW_STOP] = all.stop};
    memcpy(kept->folds.data, head, sizeof head);
    memcpy(kept->folds.data + sizeof head, windows, sizeof head * b->parts);
    *blocks += (head[WINDOW_STOP] - head[WINDOW_FIRST]) / BLOCK;
    return OK;
}

static int64_t worth(const store *s, const task_info *task, int64_t blocks) {
    int64_t parts = task->is_serial ? 1 : least(blocks, blocks * task->cost / s->module->grain);
    return most(least(parts, ra_pool_threads(s->pool)), 1);
}

/* Halve the parts until their copies of a large table take little more memory than the table. */
static int share(const store *s, const task_info *task, binding *b, const uint16_t *masks) {
    int64_t blocks = 0, turns = 0;
    for (int64_t block = 0; block < s->tables[task->table].capacity / BLOCK; block++)
        if (masks[block]) blocks++, turns += turns_in(s, task, block);
    b->blocks = blocks, b->parts = worth(s, task, most(blocks, turns / BALANCE_USUAL_TURNS));
    for (bool is_affordable = false; !is_affordable;) {
        TRY(divide(b, masks, blocks));
        TRY(balance(s, task, b, masks));
        is_affordable = true;
        for (int i = 0; i < task->sums.count; i++) {
            int64_t rows, size = s->tables[task->sums.at[i].table].capacity;
            TRY(find_windows(s, &task->sums.at[i], b, &b->sums[i], &rows));
            int64_t copies = size <= SCATTER_SMALL ? SCATTER_MOST_SMALL_COPIES : 2;
            is_affordable &= b->parts - (b->hubs > 0) <= 2 || rows <= copies * size;
        }
        if (!is_affordable) b->parts = (b->parts - (b->hubs > 0) + 1) / 2;
    }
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
    case W_INDEX: return (uintptr_t)&s->csrs[i].index[word->axis].data;
    case W_COPY: return (uintptr_t)&s->csrs[i].copies[word->axis].data;
    case W_STARTS: return (uintptr_t)&s->csrs[i].starts.data;
    case W_ENTRIES: return (uintptr_t)&s->csrs[i].entries.data;
    case W_EXTENT: return s->tables[i].shape[word->axis];
    case W_PITCH: return s->tables[i].pitch;
    case W_PLANE: return s->tables[i].plane;
    case W_RUNS: return (uintptr_t)&b->runs.data;
    case W_PARTS: return b->parts;
    case W_FAILURES: return (uintptr_t)&b->failures.data;
    case W_PARTIALS: return (uintptr_t)&b->partials.data;
    case W_HUBS: return (uintptr_t)&b->pieces.data;
    case W_WINDOWS: return (uintptr_t)&b->sums[i].windows.data;
    case W_FOLDS: return (uintptr_t)&b->sums[i].folds.data;
    case OWN_POSITIONS: return (uintptr_t)&s->tables[i].positions.data;
    case OWN_MEMBERS: return (uintptr_t)&s->sets[i].ids.data;
    }
    return 0;
}

static int begin(store *s, int which) {
    const task_info *task = &s->module->tasks.at[which];
    binding *b = &s->bindings[which];
    unbind_task(s, which);
    b->words = calloc(task->parameters + task->words.count + 1, 8);
    b->sums = calloc(task->sums.count + 1, sizeof *b->sums);
    return b->words && b->sums ? OK : no_memory();
}

static int finish(store *s, const task_info *task, binding *b) {
    int64_t merged = 0;
    for (int i = 0; i < task->sums.count; i++)
        TRY(make_records(&task->sums.at[i], b, &b->sums[i], &merged));
    if (task->sums.count || task->partials_size)
        b->merge_parts = most(least(merged / MERGE_GRAIN, b->parts), 1);
    int64_t hubs[] = {[HUB_BLOCKS] = b->hubs, [HUB_PIECES] = b->parts - (b->hubs > 0)};
    TRY(allocate(&b->pieces, sizeof hubs + b->hubs * hubs[HUB_PIECES] * task->piece_size));
    memcpy(b->pieces.data, hubs, sizeof hubs);
    TRY(allocate(&b->failures, b->parts * task->failure_size));
    TRY(allocate(&b->partials, b->parts * task->partials_size));
    for (int i = 0; i < task->words.count; i++)
        b->words[task->parameters + i] = word_of(s, b, &task->words.at[i]);
    b->made = now(s);
    return OK;
}

static bool is_current(const store *s, const task_info *task, const binding *b) {
    EACH(sum, task->sums)
        if (s->tables[sum->table].resized > b->made) return false;
    return b->made > s->rearranged;
}

int bind_task(store *s, int which) {
    const task_info *task = &s->module->tasks.at[which];
    const table *t = &s->tables[task->table];
    const subset *set = task->set == NONE ? NULL : &s->sets[task->set];
    binding *b = &s->bindings[which];
    if (is_current(s, task, b) && b->made > t->resized && (!set || b->made > set->chosen))
        return OK;
    TRY(begin(s, which));
    memory chosen = {0};
    if (set) TRY(allocate(&chosen, t->capacity / 8));
    uint16_t *masks = (uint16_t *)(set ? chosen : t->masks).data;
    for (int64_t i = 0; set && i < set->count; i++) {
        int32_t p = ints(t->positions)[ints(set->ids)[i]];
        masks[p / BLOCK] |= 1 << p % BLOCK;
    }
    int status = share(s, task, b, masks);
    release(&chosen);
    if (!status) status = order_in_strips(s, task, b);
    return status ? status : finish(s, task, b);
}

/* The runs of the positions below `count`, shared out round-robin: some ranges cost far more. */
static int schedule_round_robin(binding *b, int64_t count) {
    int64_t full = count / BLOCK, length = least(most(full / (RUNS_PER_PART * b->parts), 1), LONGEST_RUN);
    int64_t turns = (full + length * b->parts - 1) / (length * b->parts), next = b->parts;
    TRY(make_room(&b->runs, (b->parts * (turns + 1) + 1) * sizeof(run)));
    run *runs = (run *)b->runs.data;
    for (int64_t part = 0; part < b->parts; part++) {
        runs[part].first = (uint32_t)next;
        for (int64_t first = part * length; first < full; first += b->parts * length)
            runs[next++] = run_of(first, least(first + length, full), (1 << BLOCK) - 1);
        runs[part].stop = (uint32_t)next;
    }
    runs[next] = run_of(full, full + 1, (1u << count % BLOCK) - 1);
    runs[b->parts - 1].stop += count % BLOCK != 0;
    b->scheduled = count;
    return OK;
}

/* Bind an elastic task. Its parts go by powers of two, so that it is seldom bound anew. */
int bind_items(store *s, int which, int64_t count) {
    const task_info *task = &s->module->tasks.at[which];
    binding *b = &s->bindings[which];
    if (task->table == TASKS) count *= BLOCK; /* each has a block to itself */
    int64_t threads = worth(s, task, whole_blocks(count) / BLOCK), rows = 0;
    while (threads < ra_pool_threads(s->pool) && threads & (threads - 1)) threads--;
    if (!is_current(s, task, b) || threads != b->threads) {
        TRY(begin(s, which));
        EACH(sum, task->sums) rows += s->tables[sum->table].capacity;
        b->threads = threads,
        b->parts = rows ? least(threads, most(2, SCATTER_ALL_COPIES / rows)) : threads;
        for (int i = 0; i < task->sums.count; i++)
            TRY(find_windows(s, &task->sums.at[i], b, &b->sums[i], &rows));
        TRY(finish(s, task, b));
    }
    return count == b->scheduled ? OK : schedule_round_robin(b, count);
}
