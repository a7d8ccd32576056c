/* Launches as CUDA graphs.
 *
 * A launch costs the host longer than many of a decoded token's kernels run, but a graph of hundreds costs no
 * more than two. A pass launches nearly what the last one did. So launches are held back, and a batch that
 * has been seen before is replayed as a graph, with the few arguments that differ changed in place. */
#pragma once

#include "backend/cuda/driver.h"

enum {
    HELD_LIMIT = 128,
    /* The driver keeps some kilobytes for each launch of a graph. The memory plan counts on these limits. */
    GRAPH_LIMIT = 256,
    GRAPH_LAUNCH_LIMIT = 3072,
};

/* Launches, with copies of their arguments. */
struct launch_batch {
    uint64_t key; /* of the kernels and the weights that they read */
    uint32_t count, argument_bytes;
    struct launch *launches;
    uint8_t *arguments;
};

struct cached_graph {
    struct launch_batch batch;
    struct graph *graph; /* NULL for a free place */
    uint64_t used_at;
};

struct graph_cache {
    struct driver *driver;
    struct launch_batch held;
    uint64_t clock;                 /* counts launches */
    uint64_t seen[4 * GRAPH_LIMIT]; /* the keys of batches that went without a graph */
    uint32_t launch_count;          /* in all the graphs */
    struct cached_graph graphs[GRAPH_LIMIT];
};

bool graphs_open(struct graph_cache *cache, struct driver *driver, sl_error *error);
void graphs_close(struct graph_cache *cache);

/* Holds a launch back. There must be fewer than HELD_LIMIT. */
void graphs_hold(struct graph_cache *cache, const struct launch *launch);

/* Hands the held launches to the GPU. */
void graphs_submit(struct graph_cache *cache);
