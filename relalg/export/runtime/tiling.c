/* Tiles repeated stencil sweeps in time. backends/cpu/tiling.py does the same, and says how. */
#include "runtime.h"

#include <string.h>

typedef struct {
    const table *grid;
    int64_t plane, chunks, team, turns, sweeps, most_words;
    bool wraps;
    function *rows[TILING_DEEPEST];
    uint64_t *words[TILING_DEEPEST];
} tiling;

static int64_t footprint_of(const store *s, const command_info *repeat, int which) {
    const module_info *m = s->module;
    bool is_counted[m->buffers.count + 1];
    int64_t bytes = 1;
    memset(is_counted, 0, sizeof is_counted);
    for (const command_info *c = repeat + 1; c <= repeat + repeat->first; c++)
        if (c->kind == RUN)
            EACH(word, m->tasks.at[c->a].words)
                if (word->kind == W_COLUMN && m->buffers.at[word->index].table == which &&
                    !is_counted[word->index]) {
                    bytes += s->tables[which].capacity * m->buffers.at[word->index].stride;
                    is_counted[word->index] = true;
                }
    return bytes;
}

/* Choose the tiles, and say whether tiling pays. */
static bool plan(const store *s, const command_info *repeat, tiling *t) {
    int64_t tasks = 0, threads = ra_pool_threads(s->pool), times = least(repeat->times, INT32_MAX);
    int which = NONE;
    for (const command_info *c = repeat + 1; c <= repeat + repeat->first; c++)
        if (c->kind == RUN) {
            const task_info *task = &s->module->tasks.at[c->a];
            which = task->table, tasks++;
            t->most_words = most(t->most_words, task->parameters + task->words.count);
        }
    t->grid = &s->tables[which], t->wraps = s->module->tables.at[which].wraps;
    int64_t lines = t->grid->shape[0], footprint = footprint_of(s, repeat, which);
    bool always = s->module->always_tiles;
    if (footprint <= threads * TILING_NEAR_CACHE && !always) return false;
    t->plane = t->grid->pitch * (s->module->tables.at[which].axes == 3 ? t->grid->shape[1] : 1);
    int64_t thinnest = repeat->a + (t->plane % BLOCK ? 2 + (BLOCK - 1) / t->plane : 0);
    t->chunks =
        most(lines / most(thinnest, always ? 0 : TILING_CHUNK_BYTES * lines / footprint), 1);
    int64_t depth = TILING_NEAR_CACHE * t->chunks / footprint;
    if (depth < TILING_LEAST_NEAR_DEPTH && footprint > TILING_LARGE_GRID)
        depth = TILING_FAR_CACHE * t->chunks / footprint;
    t->team = most(1, least(threads, t->chunks / (2 * most(2, tasks))));
    int64_t longest = least(least(depth, t->chunks / t->team / 2), TILING_DEEPEST) / tasks;
    if (least(longest, times) * tasks < 2) return false;
    int64_t tiles = (times + longest - 1) / longest;
    t->turns = (times + tiles - 1) / tiles;
    return true;
}

/* First each chunk's range of runs, and then the runs. */
static int cut(const tiling *t, memory *m) {
    const uint16_t *masks = (const uint16_t *)t->grid->masks.data;
    int64_t lines = t->grid->shape[0], next = t->chunks;
    int64_t most_runs = t->grid->pitch % BLOCK ? 1 : 2 * t->grid->capacity / t->grid->pitch;
    TRY(make_room(m, (2 * t->chunks + most_runs) * sizeof(run)));
    run *runs = (run *)m->data;
    for (int64_t chunk = 0, block = 0; chunk < t->chunks; chunk++) {
        runs[chunk].first = (uint32_t)next;
        for (; block * BLOCK < (chunk + 1) * lines / t->chunks * t->plane; block++)
            if (next > runs[chunk].first && runs[next - 1].mask == masks[block]) runs[next - 1].stop++;
            else runs[next++] = run_of(block, block + 1, masks[block]);
        runs[chunk].stop = (uint32_t)next;
    }
    return OK;
}

static int add_sweep(store *s, tiling *t, const command_info *c, const int *swapped) {
    const task_info *task = &s->module->tasks.at[c->a];
    uint64_t *words = t->words[t->sweeps] =
        (uint64_t *)s->tile_words.data + t->sweeps * t->most_words;
    TRY(bind_task(s, c->a));
    t->rows[t->sweeps++] = task->rows;
    memcpy(words, s->bindings[c->a].words, 8 * (task->parameters + task->words.count));
    if (task->parameters) memcpy(words, c->numbers, 8 * task->parameters);
    words += task->parameters;
    EACH(word, task->words) {
        if (word->kind == W_COLUMN) *words = (uintptr_t)&s->buffers[swapped[word->index]].data;
        if (word->kind == W_RUNS) *words = (uintptr_t)&s->tile_runs.data;
        words++;
    }
    return OK;
}

/* Each sweep gets its buffers as the swaps before it leave them. */
static int bind_sweeps(store *s, const command_info *repeat, tiling *t) {
    int swapped[s->module->buffers.count + 1];
    for (int i = 0; i < s->module->buffers.count; i++) swapped[i] = i;
    TRY(make_room(&s->tile_words, 8 * TILING_DEEPEST * t->most_words));
    for (int64_t turn = 0; turn < t->turns; turn++)
        for (const command_info *c = repeat + 1; c <= repeat + repeat->first; c++) {
            if (c->kind == RUN) TRY(add_sweep(s, t, c, swapped));
            if (c->kind != SWAP) continue;
            int held = swapped[c->a];
            swapped[c->a] = swapped[c->b], swapped[c->b] = held;
        }
    return cut(t, &s->tile_runs);
}

/* A trapezoid whose sides move inward by `left` and `right` chunks a sweep. */
static bool wavefront(const tiling *t, int64_t first, int64_t stop, int left, int right, void *s) {
    for (int64_t front = first - t->sweeps; front < stop + 2 * t->sweeps; front++)
        for (int64_t sweep = 0, chunk = front; sweep < t->sweeps; sweep++, chunk--)
            if (first + left * sweep <= chunk && chunk < stop - right * sweep &&
                t->rows[sweep](t->words[sweep], (chunk + t->chunks) % t->chunks, t->chunks, s))
                return true;
    return false;
}

static int32_t band(void *words, int64_t part, int64_t parts, void *s) {
    const tiling *t = words;
    return wavefront(t, t->chunks * part / parts, t->chunks * (part + 1) / parts, part || t->wraps,
                     part + 1 < parts || t->wraps, s);
}

static int32_t seam(void *words, int64_t part, int64_t parts, void *s) {
    const tiling *t = words;
    int64_t border = t->chunks * part / parts;
    return (part || t->wraps) && wavefront(t, border, border, -1, -1, s);
}

static int prepare_sweeps(store *s, const command_info *repeat) {
    for (const command_info *c = repeat + 1; c <= repeat + repeat->first; c++) {
        if (c->kind == RUN) TRY(prepare(s, &s->module->tasks.at[c->a].use));
        if (c->kind == SWAP) TRY(ready_table(s, s->module->buffers.at[c->a].table));
    }
    return OK;
}

/* Run as many of a loop's turns as fill whole tiles, and count them in `done`. */
int run_tiles(store *s, const command_info *repeat, uint64_t *done) {
    const command_info *body = repeat + 1, *end = body + repeat->first;
    tiling t = {0};
    if (!plan(s, repeat, &t)) return OK;
    if (prepare_sweeps(s, repeat)) { /* the first turn may set a key that it then follows */
        TRY(run_commands(s, body, repeat->first, NULL));
        ++*done;
        TRY(prepare_sweeps(s, repeat));
    }
    TRY(bind_sweeps(s, repeat, &t));
    for (; *done + t.turns <= repeat->times; *done += t.turns) {
        bool is_stopped =
            ra_pool_run(s->pool, band, &t, t.team, s) || ra_pool_run(s->pool, seam, &t, t.team, s);
        for (int64_t turn = 0; turn < t.turns; turn++)
            for (const command_info *c = body; c < end; c++)
                if (c->kind == RUN) note_changes(s, &s->module->tasks.at[c->a].use);
                else swap(s, c);
        if (is_stopped || s->poll(s)) return stopped();
    }
    return OK;
}
