/* Everything that Sluice asks of the CUDA driver. The tests link an emulator in its place.
 *
 * After a failure, every call does nothing and `failure` says what happened. */
#pragma once

#include "backend/cuda/arguments.h"
#include "backend/gpu.h"

/* The GPU's memory is mapped in pieces of this size. */
enum { GRANULE = 2 << 20 };

/* The marks of the copy queue that may be under way at once. */
enum { MARK_LIMIT = 256 };

struct launch {
    enum kernel kernel;
    struct launch_grid grid;
    uint32_t shared_bytes;
    const void *argument;
};

struct graph;

struct driver {
    struct copy_queue copies; /* on a stream of their own; first, so that it can be cast back to this */
    struct gpu_info gpu;      /* driver_open fills in the name and the hardware's properties */
    uint32_t threads_per_sm;
    uint32_t code_arch;    /* after `start`, what the loaded kernels were built for: 90 for sm_90 */
    uint32_t shared_bytes; /* the most shared memory that a block may have */
    double patience;       /* the seconds that the GPU may take over a hundred launches, or over one copy */
    double flag_patience;  /* the seconds that a kernel waits for the CPU */
    const char *failure;
    bool hung; /* with that failure, even freeing memory might wait for ever, so nothing is freed */

    /* Creates the context and loads the kernels, and fails as gpu_start does. Only `close` may precede it. */
    bool (*start)(struct driver *, sl_error *error);
    void (*close)(struct driver *);
    uint64_t (*free_memory)(struct driver *);

    /* Virtual addresses, and memory behind whole granules of them. The first two fail only for lack of
     * room. */
    buffer *(*reserve)(struct driver *, uint64_t bytes);
    bool (*map)(struct driver *, buffer *start, uint64_t bytes);
    void (*unmap)(struct driver *, buffer *start, uint64_t bytes);
    void (*unreserve)(struct driver *, buffer *start, uint64_t bytes);

    /* Kernels run in order. The argument is copied. */
    void (*launch)(struct driver *, const struct launch *launch);
    /* A graph is launches that can be made again at once. An update keeps a launch's kernel, and affects only
     * later launches of the graph. create_graph returns NULL if it cannot, which is no failure. */
    struct graph *(*create_graph)(struct driver *, const struct launch *launches, uint32_t count);
    void (*update_graph)(struct driver *, struct graph *graph, uint32_t index, const struct launch *launch);
    void (*launch_graph)(struct driver *, struct graph *graph);
    void (*destroy_graph)(struct driver *, struct graph *graph);
    bool (*is_idle)(struct driver *);
};

/* The first GPU that CUDA_VISIBLE_DEVICES allows. It fails as gpu_find does. */
struct driver *driver_open(sl_error *error);
