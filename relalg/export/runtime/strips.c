/* Orders a grid's blocks for the caches. See backends/cpu/runtime/strips.py, and `Cuts` in tiling.py. */
#include "runtime.h"

typedef struct {
    const table *grid;
    int64_t plane, strips, chunks, columns; /* strips, or else chunks and columns */
} cutting;

int64_t positions_in_plane(const store *s, int which) {
    const table *t = &s->tables[which];
    int axes = s->module->tables.at[which].axes;
    return axes == 1 ? 1 : t->pitch * (axes == 3 ? t->shape[1] : 1);
}

static int64_t piece(int64_t x, int64_t size, int64_t pieces) {
    return ((x + 1) * pieces - 1) / size;
}

static int64_t key_of(const cutting *c, int64_t part, int64_t block) {
    const table *t = c->grid;
    int64_t position = block * BLOCK;
    if (c->strips) return part * c->strips + position % c->plane * c->strips / c->plane;
    int64_t first = piece(position / c->plane, t->shape[0], c->chunks) * c->columns;
    if (c->columns == 1) return first;
    return first + piece(position / t->pitch % t->shape[1], t->shape[1], c->columns);
}

/* Split a binding's runs where their keys change. Count each new one at its key's cursor, and if
 * there is a place for them, put it there. */
static void distribute(const cutting *c, const binding *b, int32_t *cursors, run *to) {
    const run *runs = (const run *)b->runs.data;
    for (int64_t part = 0; part < b->parts; part++)
        for (const run *r = runs + runs[part].first; r < runs + runs[part].stop; r++)
            for (int64_t first = r->first, stop; first < r->stop; first = stop) {
                int64_t key = key_of(c, part, first);
                for (stop = first + 1; stop < r->stop && key_of(c, part, stop) == key;) stop++;
                if (to) to[cursors[key]] = run_of(first, stop, r->mask);
                cursors[key]++;
            }
}

/* Sort the runs by their keys, into so many parts that have `keys` keys each. */
static int regroup(const cutting *c, const binding *b, int64_t parts, int64_t keys, memory *to) {
    memory cursors = {0}, made = {0};
    TRY(allocate(&cursors, 4 * (parts * keys + 1)));
    int32_t *starts = ints(cursors);
    distribute(c, b, starts + 1, NULL);
    starts[0] = (int32_t)parts;
    for (int64_t key = 0; key < parts * keys; key++) starts[key + 1] += starts[key];
    int status = allocate(&made, starts[parts * keys] * sizeof(run));
    if (!status) {
        run *runs = (run *)made.data;
        for (int64_t part = 0; part < parts; part++)
            runs[part] = run_of(starts[part * keys], starts[(part + 1) * keys], 0);
        distribute(c, b, starts, runs);
        exchange(to, &made);
    }
    release(&cursors), release(&made);
    return status;
}

int order_in_strips(const store *s, const task_info *task, binding *b) {
    if (!task->window) return OK;
    cutting c = {.grid = &s->tables[task->table], .plane = positions_in_plane(s, task->table)};
    int64_t room = most(TILING_FAR_CACHE / most(ra_pool_threads(s->pool), 2), TILING_NEAR_CACHE);
    int64_t width = most(TILING_NEAR_CACHE / task->window, STRIPS_LEAST_WIDTH);
    width = most(width, STRIPS_LINES_PER_REACH * task->window_lines * c.grid->pitch);
    c.strips = c.plane * task->window > room ? c.plane / width : 1;
    if (s->module->always_tiles) c.strips = STRIPS_FORCED;
    return c.strips > 1 ? regroup(&c, b, b->parts, c.strips, &b->runs) : OK;
}

int cut_for_tiles(store *s, int task, int64_t chunks, int64_t columns) {
    binding *b = &s->bindings[task];
    int which = s->module->tasks.at[task].table;
    if (b->chunks == chunks && b->columns == columns) return OK;
    cutting c = {&s->tables[which], positions_in_plane(s, which), 0, chunks, columns};
    TRY(regroup(&c, b, chunks * columns, 1, &b->tile_runs));
    b->chunks = chunks, b->columns = columns;
    return OK;
}
