/* The host's side of the CUDA device: what its source files share. */
#pragma once

#include "backend/cuda/graph.h"
#include "backend/cuda/link.h"
#include "base/array.h"

enum {
    WORKSPACE_BYTES = 16 * MIB, /* for one operation at a time */
    UPLOAD_BYTES = 3 * MIB,     /* a ring, for the host arrays that operations are given */
    STAGING_BYTES = 4 * MIB,    /* pinned host memory, which kernels read and write */
    SPAN_TABLE_BYTES = 768 * KIB,
    GAVE_UP_OFFSET = 8, /* of a word in the staging buffer */
    READ_LIMIT = 8,
    HEARTBEATS = 4,
};

struct address_range {
    uintptr_t start, end;
};

/* A read whose bytes have yet to be copied out of the staging buffer. */
struct pending_read {
    void *to;
    uint64_t offset, bytes;
};

struct cuda_queue {
    struct row_op_list list;
    /* The current phase: its first operation, and its items. None of its operations touches what another
     * writes. */
    uint32_t phase_start, phase_items;
    struct graph_cache graphs;
    uint32_t held_limit; /* the launches that are held back before they are submitted */
    uint64_t enqueued;   /* a running count of operations */

    /* Every so many launches the GPU says how far it is, and the host stays within a few such heartbeats. */
    uint32_t launches; /* since the last signal */
    uint64_t heartbeats[HEARTBEATS], heartbeat_count;
    struct watchdog watchdog;
    double next_query; /* when a wait next asks the driver */

    uint8_t *staging; /* its first word is how many operations the GPU is known to have finished */
    buffer *staging_on_gpu;
    uint64_t staged;
    struct pending_read reads[READ_LIMIT];
    uint32_t read_count;
    uint64_t uploaded; /* a running total of bytes, which shows when the ring has wrapped */
};

struct gpu_heap {
    buffer *start;
    uint64_t bytes;
    struct ARRAY_OF(struct address_range) blocks; /* allocations, as offsets, in order */
};

/* The last attention's spans, pages and tree slots. Later layers usually have the same, and reuse the
 * upload. */
struct span_table {
    struct string bytes;
    buffer *copy;
};

struct cuda_chain {
    struct chain_args args;
    struct rows last; /* what its last step gives */
    struct rows touched[8 + CHAIN_ADDS + CHAIN_WRITES];
    uint32_t touched_count; /* zero if there is no chain */
};

struct cuda_device {
    struct device device;
    struct driver *driver;
    const struct gpu_info *gpu;
    sl_error failure; /* an error on the host, which the next check reports */

    buffer *own; /* GPU_OWN_BYTES, which hold the next four and the span table */
    buffer *workspace, *uploads;
    uint32_t *finished_blocks;            /* [SPLIT_BAND_LIMIT] */
    const struct gpu_codebook *codebooks; /* [DTYPE_LIMIT] */
    struct cuda_queue queue;
    struct cuda_chain chain;
    struct gpu_link link;
    struct gpu_heap heap;
    struct span_table table;
    struct string next_table;
    struct ARRAY_OF(struct loaded_expert) listed;
};

static inline struct cuda_device *cuda_of(struct device *device)
{
    return (struct cuda_device *)device;
}

/* queue.c */

bool queue_open(struct cuda_device *cuda, sl_error *error);
void queue_close(struct cuda_device *cuda);

/* Enqueues a row operation. Dependencies are found from `output`, `input` and `other`, so those must cover
 * all that it touches, except the model's constant vectors. If `pieces` and `items` are zero, they follow
 * from the output's shape. */
void queue_row_op(struct cuda_device *cuda, struct row_op op);
void queue_launch_shared(struct cuda_device *cuda, enum kernel kernel, struct launch_grid grid,
                         uint32_t shared_bytes, const void *argument);

static inline void queue_launch(struct cuda_device *cuda, enum kernel kernel, struct launch_grid grid,
                                const void *argument)
{
    queue_launch_shared(cuda, kernel, grid, 0, argument);
}

/* Hands the GPU all that is enqueued. */
void queue_submit(struct cuda_device *cuda);

/* For a kernel that tells the host when it has finished. `serial` is the count of operations with it. */
struct host_signal queue_signal(struct cuda_device *cuda, uint64_t serial);

/* Whether the GPU has said that it is past this many operations, or has failed. */
bool queue_has_passed(struct cuda_device *cuda, uint64_t serial);

/* Copies a host array to the GPU, for the operation that is being enqueued. */
buffer *queue_upload(struct cuda_device *cuda, const void *array, uint64_t bytes);

/* With a NULL `from`, this writes zeros. */
void cuda_copy(struct device *device, buffer *to, const buffer *from, uint64_t bytes);
void cuda_write(struct device *device, buffer *to, const void *from, uint64_t bytes);
void cuda_read(struct device *device, void *to, const buffer *from, uint64_t bytes);
void cuda_finish(struct device *device);

/* A range of bytes as one row, for an operation that needs only its addresses. */
static inline struct rows rows_over(const buffer *start, uint64_t bytes)
{
    return (struct rows){(buffer *)start, 1, (uint32_t)divide_up(bytes, sizeof(float)), 0};
}

bool rows_overlap(struct rows a, struct rows b);

/* chain.c */

void chain_end(struct cuda_device *cuda);

/* These add a step if the chain ends in a norm and has room, and otherwise return false. */
bool chain_quantize(struct cuda_device *cuda, struct rows output, struct rows input, bool one_scale);
bool chain_write(struct cuda_device *cuda, buffer *to, const void *from, uint32_t words);

/* Each of these fills in its file's operations. */
void cuda_provide_rows(struct device *device);
void cuda_provide_chain(struct device *device);
void cuda_provide_matmul(struct device *device);
void cuda_provide_experts(struct device *device);
void cuda_provide_attention(struct device *device);

void cuda_load_codebooks(struct cuda_device *cuda);
