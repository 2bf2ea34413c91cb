/* Divides a task whose rows differ in cost. See backends/cpu/runtime/balance.py and hubs.py. */
#include "runtime.h"

int64_t turns_in(const store *s, const task_info *task, int64_t block) {
    int64_t turns = 1;
    EACH(query, task->queries) {
        bool is_csr = query->kind == CSR;
        int step = is_csr ? BLOCK : TAILED_WORDS;
        const int32_t *starts =
            ints(is_csr ? s->csrs[query->index].starts : s->tables[query->index].slices);
        turns += (starts[(block + 1) * step] - starts[block * step]) / BLOCK;
    }
    return turns;
}

static bool is_hub(const store *s, const task_info *task, int64_t turns, int64_t share) {
    return task->piece_size && turns * BALANCE_HUB_SHARES > share &&
           turns >= least(BALANCE_LEAST_HUB, s->module->grain);
}

/* Add a block to the last run of a part, or start another. */
static void add_block(run *runs, run *part, int64_t block, uint32_t mask) {
    run *last = &runs[part->stop - 1];
    if (part->stop > part->first && last->stop == block && last->mask == mask && block % LONGEST_RUN)
        last->stop++;
    else runs[part->stop++] = run_of(block, block + 1, mask);
}

/* Deal stretches of blocks to the parts in turn. `divide` has left room for a run a block. */
static void round_robin(binding *b, const uint16_t *masks, int64_t end) {
    int64_t blocks = 0;
    for (int64_t block = 0; block < end; block++) blocks += masks[block] != 0;
    int64_t length = most(blocks / (BALANCE_ROUNDS * b->parts), 1);
    run *runs = (run *)b->runs.data;
    for (int64_t part = 0; part < b->parts; part++) {
        runs[part].first = runs[part].stop = part ? runs[part - 1].stop : (uint32_t)b->parts;
        for (int64_t block = 0, taken = 0; block < end; block++)
            if (masks[block] && taken++ / length % b->parts == part)
                add_block(runs, &runs[part], block, masks[block]);
    }
}

/* Improve a binding whose parts have equal numbers of blocks. It may gain a part. */
int balance(const store *s, const task_info *task, binding *b, const uint16_t *masks) {
    int64_t parts = b->parts, total = 0, slowest = 0, blocks = 0, others = 0;
    int64_t end = s->tables[task->table].capacity / BLOCK;
    b->hubs = 0;
    if (!task->queries.count && task->is_uneven && parts > 1) round_robin(b, masks, end);
    if (!task->queries.count || parts == 1) return OK;
    run *runs = (run *)b->runs.data;
    for (int64_t part = 0; part < parts; part++) {
        int64_t before = total;
        for (const run *r = runs + runs[part].first; r < runs + runs[part].stop; r++)
            for (int64_t block = r->first; block < r->stop; block++)
                blocks++, total += turns_in(s, task, block);
        slowest = most(slowest, total - before);
    }
    if (slowest * parts <= BALANCE_TOLERANCE * total) return OK;

    int64_t hubs[BALANCE_HUB_SHARES * parts];
    for (int64_t block = 0; block < end; block++) {
        int64_t turns = masks[block] ? turns_in(s, task, block) : 0;
        if (is_hub(s, task, turns, total / parts)) hubs[b->hubs++] = block;
        else others += turns;
    }
    b->parts += b->hubs > 0;
    TRY(allocate(&b->runs, (b->parts * (1 + b->hubs) + blocks) * sizeof(run)));
    runs = (run *)b->runs.data;
    for (int64_t part = 0, block = 0, done = 0; part < b->parts; part++) {
        runs[part].first = runs[part].stop = part ? runs[part - 1].stop : (uint32_t)b->parts;
        for (int64_t i = 0; i < b->hubs; i++) add_block(runs, &runs[part], hubs[i], masks[hubs[i]]);
        for (; block < end; block++) {
            int64_t turns = masks[block] ? turns_in(s, task, block) : 0;
            if (!turns || is_hub(s, task, turns, total / parts)) continue;
            if ((2 * done + turns) * parts >= 2 * others * (part + 1)) break;
            add_block(runs, &runs[part], block, masks[block]);
            done += turns;
        }
    }
    return OK;
}
