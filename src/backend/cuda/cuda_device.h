/* The host's side of the GPU device. */
#pragma once

#include "backend/cuda/driver.h"
#include "backend/gpu.h"
#include "base/array.h"

enum {
    WORKSPACE_BYTES = 16 * MIB, /* for one operation at a time */
    LIST_BYTES = 3 * MIB,       /* a ring, for the arrays that operations are given */
    STAGING_BYTES = 4 * MIB,    /* of the host's memory, which kernels read and write */
    READ_LIMIT = 8,
};

struct extent {
    uintptr_t start, end;
};

/* A read that has yet to be moved from the staging buffer. */
struct pending_read {
    void *to;
    uint64_t offset, bytes;
};

struct cuda_queue {
    struct step_list list;
    /* The steps since the last that waits. None of them touches what another writes. */
    uint32_t phase_start, phase_items;
    fence enqueued;

    uint8_t *staging; /* it starts with the signal */
    buffer *staging_as_seen;
    uint64_t staged;
    struct pending_read reads[READ_LIMIT];
    uint32_t read_count;
    uint64_t listed; /* in all, so that it tells when the ring has come round */
};

struct heap {
    buffer *start;
    uint64_t bytes;
    struct ARRAY_OF(struct extent) blocks; /* by address */
};

/* The spans of an attention with their pages, which the next layers will have too. */
struct span_table {
    struct string bytes;
    const buffer *copy;
    uint64_t listed;
};

struct cuda_device {
    struct device device;
    struct copy_queue copies;
    struct driver *driver;
    const struct gpu_info *gpu;
    sl_error failure; /* of the host's side */

    buffer *own; /* GPU_OWN_BYTES, for the next three */
    buffer *workspace, *lists;
    const struct book *books; /* for each type */
    struct cuda_queue queue;
    struct heap heap;
    struct span_table table;
    struct string next_table;
};

static inline struct cuda_device *cuda_of(struct device *device)
{
    return (struct cuda_device *)device;
}

/* queue.c */

bool queue_open(struct cuda_device *cuda, sl_error *error);
void queue_close(struct cuda_device *cuda);

/* Its output, input and other must cover all that it touches, but for a model's vectors. Unless they are set,
 * it has an item for each piece of each row of its output. */
void queue_step(struct cuda_device *cuda, struct step step);
void queue_launch(struct cuda_device *cuda, enum kernel kernel, struct grid grid, const void *argument);

/* A copy on the GPU, for the operation that is being enqueued. */
buffer *queue_list(struct cuda_device *cuda, const void *array, uint64_t bytes);

/* Copies, or with no `from` zeroes. */
void cuda_copy(struct device *device, buffer *to, const buffer *from, uint64_t bytes);
void cuda_write(struct device *device, buffer *to, const void *from, uint64_t bytes);
void cuda_read(struct device *device, void *to, const buffer *from, uint64_t bytes);
fence cuda_mark(struct device *device);
void cuda_wait(struct device *device, fence mark);

static inline void cuda_finish(struct cuda_device *cuda)
{
    cuda_wait(&cuda->device, cuda_mark(&cuda->device));
}

/* Bytes as one row, for a step that only needs their extent. */
static inline struct rows rows_over(const buffer *start, uint64_t bytes)
{
    return (struct rows){(buffer *)start, 1, (uint32_t)divide_up(bytes, sizeof(float)), 0};
}

/* Each of these fills in its part of the device. */
void cuda_provide_memory(struct device *device);
void cuda_provide_rows(struct device *device);
void cuda_provide_matmul(struct device *device);
void cuda_provide_attention(struct device *device);

void cuda_load_codebooks(struct cuda_device *cuda);
