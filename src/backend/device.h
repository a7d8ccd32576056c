/* The interface between a model and the hardware: memory, and the operations that layers are made of.
 *
 * Callers enqueue operations on opaque buffers, from one thread at a time. Operations take effect in order. A
 * host array that is passed to one may be reused as soon as the call returns. Activations are float32.
 *
 * Every operation is batch-invariant: a row's result depends only on that row's data, and never on the other
 * rows, the number of threads or the CPU's instruction set. */
#pragma once

#include "backend/activations.h"
#include "backend/attention.h"
#include "backend/experts.h"
#include "backend/matmul.h"
#include "backend/recurrence.h"
#include "backend/selection.h"
#include "backend/streams.h"
#include "base/ledger.h"
#include "base/os/os.h"

#include <stdatomic.h>

struct region {
    buffer *start;
    uint64_t bytes;
};

/* Raise this with any change to a result's bits, or to the layout of a KV page. It keeps KV pages that an
 * older build saved from being reused. */
enum { ARITHMETIC_REVISION = 5 };

/* A point in a copy queue, or among a device's operations. It has passed once everything that was enqueued
 * before it has finished. */
typedef uint64_t fence;

/* How the CPU's threads hand their results to another thread, or in pinned memory to another device. */
struct host_flag {
    _Atomic uint32_t raised;
    double time; /* at which it was raised, by os_seconds */
};

static inline void flag_raise(struct host_flag *flag)
{
    flag->time = os_seconds();
    atomic_store(&flag->raised, 1);
}

/* For back ends. Attention counts the least that it needs: each slot's bytes once for a sequence, and its
 * multiply-adds once for each query that sees it. */
void work_count_attention(sl_work *done, const struct attention *attention);
void work_count_index(sl_work *done, const struct index_scores *index);
void work_count_matmul(sl_work *done, struct weights weights, uint32_t inputs, bool in_floats);
/* run_experts leaves this to its caller, since only the host knows how many experts a table holds. */
void work_count_experts(sl_work *done, const struct expert_shape *shape, uint32_t experts,
                        uint32_t assignments);

/* Copies between the host's memory and a device's own. They run in order among themselves, and concurrently
 * with the device's operations. */
struct copy_queue {
    /* Pinned memory is copied faster, and asynchronously. A copy must lie within one pinned region. `pin`
     * returns the memory's address on the device, or NULL if the system refuses; copies then still work. */
    buffer *(*pin)(struct copy_queue *, void *memory, uint64_t bytes);
    void (*unpin)(struct copy_queue *, void *memory);
    void (*send)(struct copy_queue *, buffer *to, const void *from, uint64_t bytes);
    void (*retrieve)(struct copy_queue *, void *to, const buffer *from, uint64_t bytes);
    fence (*mark)(struct copy_queue *);
    bool (*passed)(struct copy_queue *, fence mark);
    double rate; /* bytes a second, as last measured with nothing else running */
};

/* What callers may ask of a device. They never ask what kind it is. */
struct device_caps {
    /* The device's memory is not the host's, so weights arrive through `copies` and not straight from
     * disk. */
    bool own_memory;
    /* Operations run in the background. Waiting for a result costs a round trip, and a buffer is in use until
     * device_finish. */
    bool asynchronous;
};

struct device {
    const char *name;
    struct ledger *ledger;
    struct device_caps caps;
    struct copy_queue *copies; /* only with caps.own_memory */
    sl_work done;              /* running totals, to compare with the machine's bandwidth and peak rates */
    void (*close)(struct device *);
    /* Waits for all operations. */
    void (*finish)(struct device *);
    /* Waits too, and returns false if any operation has failed since the last check. */
    bool (*check)(struct device *, sl_error *error);

    /* Hand-offs between an asynchronous device and the host. */

    /* Starts all the operations so far, and sets *passed without waiting. It fails as `check` does, so a
     * device that stops answering ends a wait. */
    bool (*poll)(struct device *, fence mark, bool *passed, sl_error *error);
    /* `check` sets this if the device gave up waiting for a flag, which takes the process being stopped. What
     * it computed since is wrong. */
    bool gave_up;

    /* Memory */

    /* Returns zeroed memory, which is charged to the device's ledger. */
    buffer *(*allocate)(struct device *, uint64_t bytes, sl_error *error);
    void (*release)(struct device *, buffer *memory, uint64_t bytes);
    /* For a pool that grows and shrinks: `reserve` takes addresses, `commit` puts memory behind whole extents
     * of them, and `discard` and `unreserve` undo those. The caller charges the ledger. */
    buffer *(*reserve)(struct device *, uint64_t bytes, sl_error *error);
    bool (*commit)(struct device *, buffer *memory, uint64_t bytes, sl_error *error);
    void (*discard)(struct device *, buffer *memory, uint64_t bytes);
    void (*unreserve)(struct device *, buffer *memory, uint64_t bytes);
    /* Faults committed pages in, on all threads. It is only for speed: a page's first touch can cost more
     * than reading it from disk, and a read would leave that to one thread. */
    void (*populate)(struct device *, const struct region *regions, uint32_t count);
    void (*write)(struct device *, buffer *to, const void *from, uint64_t bytes);
    /* The bytes are in `to` after device_finish. */
    void (*read)(struct device *, void *to, const buffer *from, uint64_t bytes);
    void (*copy)(struct device *, buffer *to, const buffer *from, uint64_t bytes);

    /* Weights. matmul.h has the shapes. A matmul may read its weights ahead of its turn, so those must
     * not be the output of an operation that has yet to finish. */

    /* The bits are the same on every device. */
    void (*dequantize)(struct device *, const struct dequantize *matrices, uint32_t count);
    /* Quantizes an input for weights of `type` now. Without this call, its first matmul does so. */
    void (*quantize_input)(struct device *, struct matmul_input *input, enum dtype type);
    /* output = input * weights^T, for up to MATMUL_BATCH matmuls that do not depend on each other. */
    void (*matmul)(struct device *, const struct matmul *matmuls, uint32_t count);
    /* output = input * weights. */
    void (*matmul_transposed)(struct device *, const struct transposed_matmul *matmul);

    /* Operations on rows. Arrays are [n, width] unless the comment says otherwise. */

    /* to = from. */
    void (*copy_rows)(struct device *, struct rows to, struct rows from);
    /* to = from, [count], as BF16. It rounds to nearest, and ties to even. */
    void (*to_bf16)(struct device *, buffer *to, const buffer *from, uint32_t count);
    /* output = input / sqrt(mean(input^2) + epsilon) * weight. `weight` is [width], or NULL for ones. The
     * output may be the input. */
    void (*rms_norm)(struct device *, struct rows output, struct rows input, const buffer *weight,
                     float epsilon);
    /* x *= factor. scale_by reads the factor from the device's memory. */
    void (*scale)(struct device *, struct rows x, float factor);
    void (*scale_by)(struct device *, struct rows x, const buffer *factor);
    /* x = limit * tanh(x / limit). */
    void (*softcap)(struct device *, struct rows x, float limit);
    /* sum += addend * factor. An addend with a stride of zero is broadcast to all rows. */
    void (*add)(struct device *, struct rows sum, struct rows addend, float factor);
    /* output = activation(gate) * up, which is SwiGLU with SiLU and GeGLU with GELU. A gate of [n, 1] is
     * broadcast along its row. The output may be either input. */
    void (*glu)(struct device *, struct rows output, struct rows gate, struct rows up,
                enum activation activation);
    /* up = the activation of both. It may overwrite the gate. */
    void (*activate)(struct device *, struct rows gate, struct rows up, struct mlp_activation activation);
    /* x -= mean(x), which with rms_norm after it is LayerNorm. */
    void (*subtract_mean)(struct device *, struct rows x);
    /* x = softmax(x), for rows of up to RESIDUAL_LIMIT columns. */
    void (*softmax)(struct device *, struct rows x);
    /* output[i] = dot(a[i], b[i]), where the output is [n, 1]. A `b` with a stride of zero serves all rows.
     */
    void (*dot)(struct device *, struct rows output, struct rows a, struct rows b);
    /* x = xIELU(x), as activations.h defines it. Each parameter is one float. */
    void (*xielu)(struct device *, struct rows x, const buffer *const parameters[XIELU_PARAMS]);
    /* output[i, c] = input[i, c] * (gains[i, c / (width / groups)] + base[c]). `gains` is [n, groups], and
     * `base` is [width] or NULL for zeros. The output may be the input. */
    void (*modulate)(struct device *, struct rows output, struct rows input, struct rows gains,
                     const buffer *base);
    /* Rotates each pair (x, y) among a head's first `dims` columns to (x cos - y sin, y cos + x sin). `heads`
     * is [tokens * heads, head_dim]. `cos_sin` is [tokens, dims]: dims / 2 cosines, then as many sines. */
    void (*rope)(struct device *, struct rows heads, struct rows cos_sin, enum rope_style rope_style);
    /* Copies the largest values of a row, [1, vocab_size], to the host, in the order of their columns. There
     * are at least `k`, unless the row is shorter, and at most TOP_K_CAPACITY; none is below a value that is
     * left out. Returns the count, or zero if the caller must read the whole row. It is NULL where the host
     * can read the row in place. */
    uint32_t (*top_k)(struct device *, struct rows row, uint32_t k, sl_token *columns, float *values);

    /* Mixtures of experts. experts.h has the formulas and shapes. */

    /* Returns the point after which the host has its copies, if it wants any. */
    fence (*route)(struct device *, const struct route *route);
    void (*run_experts)(struct device *, const struct expert_run *run);
    void (*moe_combine)(struct device *, const struct moe_combine *combine);

    /* Attention. attention.h has the shapes. */

    /* Writes the spans' keys and values, [tokens, kv.heads * head_dim], to their slots in the KV cache. */
    void (*kv_store)(struct device *, const struct attention *attention, struct rows keys,
                     struct rows values);
    /* rms_norm and rope of the queries and the keys, and then kv_store, where one operation is faster than
     * those; or NULL. */
    void (*prepare_heads)(struct device *, const struct attention *attention, const struct new_heads *heads);
    /* Copies one layer's key and value from slot `from` to slot `to`. */
    void (*kv_move)(struct device *, buffer *const *pages, struct kv_shape kv, uint32_t to, uint32_t from);
    /* output = softmax(scale * Q K^T) V, over the positions that each query sees. */
    void (*attend)(struct device *, const struct attention *attention);

    /* Sparse attention. selection.h has the formulas and shapes. */

    void (*index_scores)(struct device *, const struct index_scores *index);
    void (*select)(struct device *, const struct selection *selection);
    void (*kv_gather)(struct device *, const struct kv_gather *gather);

    /* Several residual streams. streams.h has the formulas and shapes. */

    void (*mix_streams)(struct device *, const struct stream_mix *mix);
    void (*sinkhorn)(struct device *, const struct sinkhorn *sinkhorn);

    /* Recurrent layers. recurrence.h has the formulas and shapes. */

    void (*conv1d)(struct device *, const struct conv1d *conv);
    void (*ssm_scan)(struct device *, const struct ssm_scan *scan);
    void (*pool_scan)(struct device *, const struct pool_scan *scan);
};

static inline void device_finish(struct device *device)
{
    device->finish(device);
}

/* Checks that this CPU runs the kernel set called `name`, and returns its name as a static string. NULL
 * chooses the best set. */
const char *cpu_kernels(const char *name, sl_error *error);

struct device *cpu_open(const char *kernels, unsigned threads, struct ledger *ledger, sl_error *error);

/* What cpu_open charges to the ledger. */
uint64_t cpu_bytes(unsigned threads);

/* The threads of a device from cpu_open. They are free between its operations. */
struct pool *cpu_pool(struct device *device);

/* The CPU's buffers are host memory, so a disk read can fill them. */
static inline buffer *cpu_buffer(const void *memory)
{
    return (buffer *)memory;
}

static inline uint8_t *cpu_memory(const buffer *memory)
{
    return (uint8_t *)memory;
}
