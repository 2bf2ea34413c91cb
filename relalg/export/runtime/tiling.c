/* Tiles repeated stencil sweeps in time. backends/cpu/runtime/tiling.py does the same, and says how. */
#include "runtime.h"

#include <math.h>
#include <string.h>

typedef struct {
    int table;
    int64_t tasks, most_words, most_blocks, footprint, streams; /* of one turn */
    int64_t bands, most_sweeps;
    bool prefetches;
    bool *is_used; /* for each buffer */
    tile_words *tile;
    uint64_t *words; /* for each sweep, its arguments and then a cell for each */
} tiling;

/* Make the store ready for one turn of some commands, and count what that runs. */
static int survey(store *s, tiling *t, const command_info *c, int count, int64_t times) {
    for (const command_info *end = c + count; c < end; c += 1 + c->first) {
        if (c->kind == REPEAT) TRY(survey(s, t, c + 1, c->first, times * c->times));
        if (c->kind == SWAP) TRY(ready_table(s, s->module->buffers.at[c->a].table));
        if (c->kind != RUN) continue;
        const task_info *task = &s->module->tasks.at[c->a];
        TRY(prepare(s, &task->use));
        TRY(bind_task(s, c->a));
        t->table = task->table, t->tasks += times;
        t->most_words = most(t->most_words, task->parameters + task->words.count);
        t->most_blocks = most(t->most_blocks, s->bindings[c->a].blocks);
        EACH(word, task->words)
            if (word->kind == W_COLUMN && s->module->buffers.at[word->index].table == t->table)
                t->is_used[word->index] = true;
    }
    return OK;
}

/* Count the streams and their bytes, and if there is a place for them, describe them there. */
static void list_streams(const store *s, tiling *t, uint64_t *to) {
    const module_info *m = s->module;
    const table *grid = &s->tables[t->table];
    bool is_listed[m->buffers.count + 1];
    memset(is_listed, 0, sizeof is_listed);
    t->footprint = t->streams = 0;
    EACH(field, m->fields)
        EACH(slot, field->slots) {
            const buffer_info *b = &m->buffers.at[slot->buffer];
            bool is_plane = b->lanes == PLANAR;
            if (!t->is_used[slot->buffer] || (is_listed[slot->buffer] && !is_plane)) continue;
            int64_t size = grid->capacity * (is_plane ? slot->size : b->stride);
            is_listed[slot->buffer] = true, t->footprint += size, t->streams++;
            if (!to) continue;
            *to++ = (uintptr_t)&s->buffers[slot->buffer].data;
            *to++ = is_plane ? slot->offset * grid->plane : 0;
            *to++ = size;
        }
}

static int64_t thinnest(int64_t reach, int64_t step) {
    return reach + (step % BLOCK ? 1 + (BLOCK - 1) / step : 0);
}

static int64_t columns_of(const store *s, int which, int64_t reach, int64_t thickness) {
    const table *grid = &s->tables[which];
    if (s->module->tables.at[which].axes < 3 || !reach) return 1;
    return most(grid->shape[1] / most(thinnest(reach, grid->pitch), thickness), 1);
}

static int64_t evenly(int64_t total, int64_t limit) {
    int64_t shares = (total + limit - 1) / limit;
    return (total + shares - 1) / shares;
}

/* Choose the tiles, and say whether tiling pays. */
static bool plan(const store *s, const command_info *repeat, tiling *t, tile_words *tile) {
    const table *grid = &s->tables[t->table];
    int64_t threads = ra_pool_threads(s->pool), lines = grid->shape[0], footprint = t->footprint;
    int64_t total = (repeat->times < INT32_MAX ? repeat->times : INT32_MAX) * t->tasks;
    bool always = s->module->always_tiles, is_large = footprint > TILING_LARGE_GRID;
    bool pays =
        is_large || (threads > TILING_FEW_THREADS && footprint > threads * TILING_NEAR_CACHE);
    pays &= t->most_blocks * BLOCK >= TILING_COVER * grid->capacity;
    if (!footprint || !(always || pays)) return false;
    int64_t plane = positions_in_plane(s, t->table);
    int64_t thickness =
        most(thinnest(repeat->a, plane), always ? 0 : TILING_CHUNK_BYTES * lines / footprint);
    int64_t chunks = most(lines / thickness, 1), depth = TILING_NEAR_CACHE * chunks / footprint;
    const table_info *info = &s->module->tables.at[t->table];
    *tile = (tile_words){.chunks = chunks, .columns = 1, .strip = 1};
    tile->chunks_wrap = info->wraps, tile->columns_wrap = info->columns_wrap || plane % BLOCK;
    t->prefetches = true;
    if (always) {
        tile->columns = columns_of(s, t->table, repeat->b, 0), tile->strip = 2;
    } else if (is_large && depth < least(TILING_LEAST_NEAR_DEPTH, total)) {
        int64_t wanted = least(TILING_STRIP_DEPTH, total);
        depth = TILING_FAR_CACHE * chunks / footprint, t->prefetches = false;
        if (depth < wanted) {
            thickness = TILING_COLUMN_POSITIONS / grid->pitch;
            tile->columns = columns_of(s, t->table, repeat->b, thickness);
            int64_t room = TILING_FAR_CACHE * chunks * tile->columns / footprint;
            depth = most(depth, least(wanted, (int64_t)sqrt((double)(room / 2))));
            tile->strip = most(room / most(depth, 1), 1);
        }
    }
    t->bands = most(1, least(threads, chunks / (2 * least(most(2, t->tasks), TILING_STRIP_DEPTH))));
    int64_t longest = least(least(depth, chunks / t->bands / 2), TILING_DEEPEST);
    if (least(longest, total) < 2) return false;
    t->most_sweeps = evenly(total, longest);
    return true;
}

/* Run the sweeps that have been added. */
static int run_tile(store *s, tiling *t) {
    tile_words *tile = t->tile;
    list_streams(s, t, (uint64_t *)(tile + 1) + 2 * tile->sweeps);
    tile->is_seam = false, tile->streams = t->prefetches ? t->streams : 0;
    bool is_stopped = ra_pool_run(s->pool, ra_wavefront, tile, t->bands, s);
    tile->is_seam = true, tile->streams = 0;
    if (!is_stopped && (t->bands > 1 || tile->chunks_wrap))
        is_stopped = ra_pool_run(s->pool, ra_wavefront, tile, t->bands, s);
    tile->sweeps = 0;
    return is_stopped || s->poll(s) ? stopped() : OK;
}

/* A sweep keeps its buffers in cells of its own, so the swaps after it need not wait. */
static int add_sweep(store *s, tiling *t, const command_info *c) {
    const task_info *task = &s->module->tasks.at[c->a];
    if (t->tile->sweeps == t->most_sweeps) TRY(run_tile(s, t));
    TRY(bind_task(s, c->a));
    TRY(cut_for_tiles(s, c->a, t->tile->chunks, t->tile->columns));
    uint64_t *words = t->words + 2 * t->most_words * t->tile->sweeps;
    uint64_t *call = (uint64_t *)(t->tile + 1) + 2 * t->tile->sweeps++;
    call[0] = (uintptr_t)task->rows, call[1] = (uintptr_t)words;
    memcpy(words, s->bindings[c->a].words, 8 * (task->parameters + task->words.count));
    if (task->parameters) memcpy(words, c->numbers, 8 * task->parameters);
    words += task->parameters;
    EACH(word, task->words) {
        if (word->kind == W_COLUMN) {
            words[t->most_words] = (uintptr_t)s->buffers[word->index].data;
            *words = (uintptr_t)&words[t->most_words];
        }
        if (word->kind == W_RUNS) *words = (uintptr_t)&s->bindings[c->a].tile_runs.data;
        words++;
    }
    note_changes(s, &task->use);
    return OK;
}

static int add_turns(store *s, tiling *t, const command_info *repeat, uint64_t times) {
    for (uint64_t turn = 0; turn < times; turn++)
        for (const command_info *c = repeat + 1; c <= repeat + repeat->first; c += 1 + c->first) {
            if (c->kind == REPEAT) TRY(add_turns(s, t, c, c->times));
            else if (c->kind == RUN) TRY(add_sweep(s, t, c));
            else swap(s, c);
        }
    return OK;
}

/* Run a loop in tiles if that pays, and count the turns that have been made in `done`. */
int run_tiles(store *s, const command_info *repeat, uint64_t *done) {
    bool is_used[s->module->buffers.count + 1];
    memset(is_used, 0, sizeof is_used);
    tiling t = {.is_used = is_used};
    if (!repeat->times) return OK;
    if (survey(s, &t, repeat + 1, repeat->first, 1)) { /* the first turn may set a key it follows */
        TRY(run_commands(s, repeat + 1, repeat->first, NULL));
        if (++*done == repeat->times) return OK;
        t.tasks = 0;
        TRY(survey(s, &t, repeat + 1, repeat->first, 1));
    }
    tile_words tile;
    list_streams(s, &t, NULL);
    if (!plan(s, repeat, &t, &tile)) return OK;
    int64_t head = sizeof tile + 8 * (2 * t.most_sweeps + 3 * t.streams);
    TRY(make_room(&s->tile, head + 16 * t.most_sweeps * t.most_words));
    t.tile = (tile_words *)s->tile.data, t.words = (uint64_t *)(s->tile.data + head);
    *t.tile = tile;
    TRY(add_turns(s, &t, repeat, repeat->times - *done));
    *done = repeat->times;
    return run_tile(s, &t);
}
