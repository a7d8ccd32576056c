/* The operations that a model is made of, on whatever runs them.
 *
 * Callers enqueue operations on opaque buffers. Operations take effect in order; host arrays that are passed
 * to one may be reused as soon as the call returns. The CPU runs each at once.
 *
 * Every result depends only on the data of its own row: never on other rows, threads or the kernel set. */
#pragma once

#include "backend/activations.h"
#include "backend/attention.h"
#include "backend/matmul.h"
#include "backend/recurrence.h"
#include "base/ledger.h"

struct region {
    buffer *start;
    uint64_t bytes;
};

/* Raise it with any change to a result's bits, so that keys and values saved before are not mixed in. */
enum { ARITHMETIC_REVISION = 3 };

/* Stands for everything that was enqueued before it was taken. */
typedef uint64_t fence;

/* What products and attention have done so far, to set against the machine's limits. */
struct work_done {
    uint64_t bytes; /* of weights, keys and values */
    uint64_t integer_multiply_adds, float_multiply_adds;
    uint64_t link_bytes; /* of weights, sent to it */
};

/* The least that attending needs: each slot once for a sequence, and each once for a query that sees it. */
void attention_count_work(const struct attention *attention, const struct kv_chunk *chunk,
                          struct work_done *done);

/* The way between the host's memory and a device's own. Copies run in order, beside the operations and not
 * among them. */
struct copy_queue {
    /* Pinned memory is copied faster and in the background. One copy may not span two such regions. */
    void (*pin)(struct copy_queue *, void *memory, uint64_t bytes);
    void (*unpin)(struct copy_queue *, void *memory);
    void (*send)(struct copy_queue *, buffer *to, const void *from, uint64_t bytes);
    void (*retrieve)(struct copy_queue *, void *to, const buffer *from, uint64_t bytes);
    fence (*mark)(struct copy_queue *);
    bool (*passed)(struct copy_queue *, fence mark);
};

/* What callers may ask of a device. They never ask what kind it is. */
struct device_caps {
    /* Its memory is apart from the host's, so weights reach it through `copies` and not straight from disk.
     */
    bool own_memory;
    /* Operations run in the background. Waiting for a result costs a round trip, and a buffer is in use until
     * a later fence has passed. */
    bool asynchronous;
};

struct device {
    const char *name;
    struct ledger *ledger;
    struct device_caps caps;
    struct copy_queue *copies; /* only with caps.own_memory */
    struct work_done done;
    void (*close)(struct device *);
    /* Waits for all operations, and says whether all since the last check have worked. */
    bool (*check)(struct device *, sl_error *error);

    /* Zeroed memory, charged to the device's ledger. */
    buffer *(*allocate)(struct device *, uint64_t bytes, sl_error *error);
    void (*release)(struct device *, buffer *memory, uint64_t bytes);
    /* Addresses for memory that grows and shrinks. The caller charges what it commits, in whole extents, and
     * discards it. */
    buffer *(*reserve)(struct device *, uint64_t bytes, sl_error *error);
    bool (*commit)(struct device *, buffer *memory, uint64_t bytes, sl_error *error);
    /* Optional before use. The first touch of a page can cost more than reading it from disk, and this shares
     * that out, where a read would leave it all to the thread that asks. */
    void (*populate)(struct device *, const struct region *regions, uint32_t count);
    void (*discard)(struct device *, buffer *memory, uint64_t bytes);
    void (*unreserve)(struct device *, buffer *memory, uint64_t bytes);
    void (*write)(struct device *, buffer *to, const void *from, uint64_t bytes);
    /* The bytes are there once a later fence has been waited for. */
    void (*read)(struct device *, void *to, const buffer *from, uint64_t bytes);
    void (*copy)(struct device *, buffer *to, const buffer *from, uint64_t bytes);
    void (*copy_rows)(struct device *, struct rows to, struct rows from);
    fence (*mark)(struct device *);
    void (*wait)(struct device *, fence mark);

    /* Weights as floats. */
    void (*dequantize)(struct device *, struct rows output, struct weights weights);
    /* Floats as BF16. */
    void (*to_bf16)(struct device *, buffer *to, const buffer *from, uint32_t count);
    /* Optional: converts an operand for weights of this type ahead of its products. */
    void (*quantize_input)(struct device *, struct operand *operand, enum dtype type);
    /* Up to MATMUL_BATCH that do not depend on each other. */
    void (*matmul)(struct device *, const struct matmul *matmuls, uint32_t count);
    void (*matmul_transposed)(struct device *, const struct transposed_matmul *matmul);

    /* In these, the output may be an input. `gain` may be NULL. */
    void (*rms_norm)(struct device *, struct rows output, struct rows input, const buffer *gain,
                     float epsilon);
    void (*scale)(struct device *, struct rows rows, float factor);
    /* The same, by one of a model's numbers. */
    void (*scale_by)(struct device *, struct rows rows, const buffer *factor);
    /* x = limit * tanh(x / limit) */
    void (*softcap)(struct device *, struct rows rows, float limit);
    /* A stride of zero adds one row to all. */
    void (*add)(struct device *, struct rows sum, struct rows addend, float factor);
    /* output = activation(gate) * value. A gate of one column serves its whole row. */
    void (*glu)(struct device *, struct rows output, struct rows gate, struct rows value,
                enum activation activation);
    void (*xielu)(struct device *, struct rows rows, const buffer *const numbers[XIELU_NUMBERS]);
    /* output = input * (gain + base). A gain serves an equal share of the columns. `base` may be NULL. */
    void (*modulate)(struct device *, struct rows output, struct rows input, struct rows gains,
                     const buffer *base);
    /* A row of `turns` has cosines and then sines, and serves an equal share of `heads`. */
    void (*rope)(struct device *, struct rows heads, struct rows turns, enum rope_style rope_style);
    /* Output row i is the sum, in order, of its `each` picks of `input` times their weights. */
    void (*moe_combine)(struct device *, struct rows output, struct rows input, const uint32_t *picks,
                        const float *weights, uint32_t each);

    /* Puts the spans' rows of keys and values in their slots. */
    void (*kv_store)(struct device *, const struct attention *attention, struct rows keys,
                     struct rows values);
    /* Adds a stretch to the carry of one sequence's spans. Where stretches are cut changes no result. */
    void (*attend_chunk)(struct device *, const struct attention *attention, struct kv_chunk chunk);
    void (*attend)(struct device *, const struct attention *attention);
    void (*kv_move)(struct device *, buffer *const *pages, struct kv_shape kv, uint32_t to, uint32_t from);

    void (*conv1d)(struct device *, const struct conv1d *conv);
    void (*ssm_scan)(struct device *, const struct ssm_scan *scan);

    /* Brings the host a row's largest values in the order of their columns: at least `wanted`, at most
     * TOP_K_CAPACITY, and none below one that is left out. Returns how many, or zero if it cannot. It is NULL
     * where the whole row is at hand anyway. */
    uint32_t (*top_k)(struct device *, struct rows row, uint32_t wanted, sl_token *columns, float *values);
};

static inline void device_finish(struct device *device)
{
    device->wait(device, device->mark(device));
}

/* The lasting name of a kernel set that this CPU runs, or of the best for NULL. */
const char *cpu_kernels(const char *name, sl_error *error);

struct device *cpu_open(const char *kernels, unsigned threads, struct ledger *ledger, sl_error *error);

/* What cpu_open charges to the ledger. */
uint64_t cpu_bytes(unsigned threads);

/* The CPU's buffers are host memory, so the disk can fill them. */
static inline buffer *cpu_buffer(const void *memory)
{
    return (buffer *)memory;
}

static inline uint8_t *cpu_memory(const buffer *memory)
{
    return (uint8_t *)memory;
}
