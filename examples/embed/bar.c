/* An elastic bar swings down under its own weight. It prints each vertex's shift.
 *
 * Usage: bar CELLS STEPS */
#include <stdio.h>
#include <stdlib.h>

#include "solid.h"

#define LENGTH 0.1
#define DT 0.005

typedef struct {
    int32_t tail, head;
} edge;

static void check(solid_status status) {
    if (status == SOLID_OK) return;
    fprintf(stderr, "%s\n", solid_message());
    exit(EXIT_FAILURE);
}

static void *array(size_t count, size_t size) {
    void *made = calloc(count, size);
    if (!made) abort();
    return made;
}

static int by_ends(const void *a, const void *b) {
    const edge *x = a, *y = b;
    return x->tail != y->tail ? x->tail - y->tail : x->head - y->head;
}

/* Each cube is cut into six, one for each order in which to walk along the axes. */
static void cut(int cells, int32_t *corners) {
    static const int orders[6][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                     {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    const int steps[3] = {(5 * cells + 1) * (cells + 1), cells + 1, 1};
    for (int x = 0; x < cells; x++)
        for (int y = 0; y < 5 * cells; y++)
            for (int z = 0; z < cells; z++)
                for (int i = 0; i < 6; i++, corners += 4) {
                    corners[0] = x * steps[0] + y * steps[1] + z;
                    for (int k = 0; k < 3; k++) corners[k + 1] = corners[k] + steps[orders[i][k]];
                }
}

static edge joining(const int32_t *corners, size_t i) {
    return (edge){corners[i / 4], corners[i / 16 * 4 + i % 4]};
}

/* The matrix has a block for each pair of a tet's corners. Give how many differ. */
static size_t find_edges(const int32_t *corners, size_t tets, edge *edges) {
    size_t count = 0;
    for (size_t i = 0; i < 16 * tets; i++) edges[i] = joining(corners, i);
    qsort(edges, 16 * tets, sizeof *edges, by_ends);
    for (size_t i = 0; i < 16 * tets; i++)
        if (!count || by_ends(&edges[count - 1], &edges[i])) edges[count++] = edges[i];
    return count;
}

static solid_store *make_bar(int cells, size_t vertices) {
    size_t tets = 30 * (size_t)cells * cells * cells, free_count = 0, side = cells + 1;
    int32_t *corners = array(4 * tets, sizeof *corners), *keys = array(16 * tets, sizeof *keys);
    edge *edges = array(16 * tets, sizeof *edges);
    double *points = array(3 * vertices, sizeof *points);
    cut(cells, corners);
    size_t count = find_edges(corners, tets, edges);

    solid_store *store;
    solid_sizes sizes = {.Vertices = vertices, .Edges = count, .Tets = tets};
    check(solid_create(&store, &sizes, 0));
    check(solid_load_Tets_v(store, corners, 4 * tets));
    for (size_t i = 0; i < 16 * tets; i++) {
        edge wanted = joining(corners, i);
        keys[i] = (edge *)bsearch(&wanted, edges, count, sizeof *edges, by_ends) - edges;
    }
    check(solid_load_Tets_e(store, keys, 16 * tets));
    for (size_t i = 0; i < count; i++) keys[i] = edges[i].tail;
    check(solid_load_Edges_tail(store, keys, count));
    for (size_t i = 0; i < count; i++) keys[i] = edges[i].head;
    check(solid_load_Edges_head(store, keys, count));

    for (size_t v = 0; v < vertices; v++) {
        size_t at[3] = {v / side / (5 * cells + 1), v / side % (5 * cells + 1), v % side};
        for (int k = 0; k < 3; k++) points[3 * v + k] = at[k] * LENGTH / (5 * cells);
        if (at[1] > 0) keys[free_count++] = v;
    }
    check(solid_load_Vertices_pos(store, points, 3 * vertices));
    check(solid_choose_free(store, keys, free_count));
    check(solid_weigh(store, 1000));
    free(corners), free(keys), free(edges), free(points);
    return store;
}

int main(int count, char **words) {
    int cells = count == 3 ? atoi(words[1]) : 0, steps = count == 3 ? atoi(words[2]) : 0;
    if (cells < 1 || cells > 100) {
        fprintf(stderr, "Usage: bar CELLS STEPS, with 1 to 100 cells across\n");
        return EXIT_FAILURE;
    }
    size_t vertices = (size_t)(cells + 1) * (5 * cells + 1) * (cells + 1);
    solid_store *store = make_bar(cells, vertices);
    check(solid_set_rate(store, 1 / DT));
    for (int step = 1; step <= steps; step++) {
        int64_t iterations;
        check(solid_advance(store));
        check(solid_get_iterations(store, &iterations));
        fprintf(stderr, "step %d: the last solve took %d iterations\n", step, (int)iterations);
    }
    double *shift = array(3 * vertices, sizeof *shift);
    check(solid_read_Vertices_shift(store, shift, 3 * vertices));
    for (size_t v = 0; v < vertices; v++)
        printf("%.17g %.17g %.17g\n", shift[3 * v], shift[3 * v + 1], shift[3 * v + 2]);
    free(shift);
    solid_destroy(store);
    return EXIT_SUCCESS;
}
