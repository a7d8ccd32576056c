/* Everything that Sluice asks of the CUDA driver. The tests link an emulator in its place.
 *
 * After a failure, every call does nothing and `failure` says what happened. */
#pragma once

#include "backend/cuda/arguments.h"
#include "sluice.h"

/* The GPU's memory is mapped in pieces of this size. */
enum { GRANULE = 2 << 20 };

struct launch_grid {
    uint32_t x, y, z;
};

struct driver {
    char name[96];
    uint32_t major, minor;
    uint32_t sm_count, threads_per_sm;
    uint64_t memory;
    bool integrated;
    uint32_t code_arch; /* after `start`, what the loaded kernels were built for: 90 for sm_90 */
    const char *failure;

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

    /* Returns the host memory's address for kernels, or NULL if the system will not pin it. */
    buffer *(*pin)(struct driver *, void *memory, uint64_t bytes);
    void (*unpin)(struct driver *, void *memory);

    /* Kernels run in order. The argument is copied. */
    void (*launch)(struct driver *, enum kernel kernel, struct launch_grid grid, const void *argument);
    bool (*is_idle)(struct driver *);

    /* Copies run on their own stream, as a copy_queue's do. Marks count from one. */
    void (*send)(struct driver *, buffer *to, const void *from, uint64_t bytes);
    void (*retrieve)(struct driver *, void *to, const buffer *from, uint64_t bytes);
    uint64_t (*mark)(struct driver *);
    bool (*passed)(struct driver *, uint64_t mark);
};

/* The first GPU that CUDA_VISIBLE_DEVICES allows. It fails as gpu_find does. */
struct driver *driver_open(sl_error *error);
