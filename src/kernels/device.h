/* The operations that a model is made of, on whatever runs them.
 *
 * Callers enqueue operations on opaque buffers. Operations take effect in order; host arrays that are passed
 * to one may be reused as soon as the call returns. The CPU runs each at once.
 *
 * Every result depends only on the data of its own row: never on other rows, threads or the kernel set. */
#pragma once

#include "base/dtype.h"
#include "base/ledger.h"

/* The device's memory. Only a device looks inside. */
typedef struct buffer buffer;

static inline buffer *buffer_at(const buffer *start, uint64_t bytes)
{
    return (buffer *)((const char *)start + bytes);
}

/* `count` rows of `width` floats, each `stride` floats after the one before. */
struct rows {
    buffer *data;
    uint32_t count, width, stride;
};

static inline struct rows rows_range(struct rows rows, uint32_t first, uint32_t count)
{
    return (struct rows){buffer_at(rows.data, sizeof(float) * first * rows.stride), count, rows.width,
                         rows.stride};
}

static inline struct rows rows_columns(struct rows rows, uint32_t first, uint32_t width)
{
    return (struct rows){buffer_at(rows.data, sizeof(float) * first), rows.count, width, rows.stride};
}

/* Cuts each of these gapless rows into rows of `width`. */
static inline struct rows rows_split(struct rows rows, uint32_t width)
{
    return (struct rows){rows.data, rows.count * (rows.width / width), width, width};
}

/* Products */

/* Matrix rows, in the layout that they have on disk. */
struct weights {
    enum dtype type;
    const buffer *data;
    uint32_t rows, columns;
};

/* The input of products. The device converts it once for each kind of weight, into `workspace`. */
struct operand {
    struct rows rows;
    buffer *workspace; /* operand_bytes(width) for each row */
    unsigned prepared; /* the device's note of what the workspace holds; zero when `rows` are new */
};

static inline uint64_t operand_bytes(uint32_t width)
{
    return ((uint64_t)width + 255) / 256 * 768;
}

/* Output row i, column j is input row picks[i], or i without picks, times weight row j. */
struct product {
    struct weights weights;
    struct operand *input;
    const uint32_t *picks;
    struct rows output;
};

enum { PRODUCT_BATCH = 64 };

/* The same for a matrix that is stored with a row for each column of the input. Its columns are dealt out in
 * turn to the first `ways` outputs. */
struct transposed_product {
    struct weights weights;
    struct rows input;
    const uint32_t *picks;
    struct rows outputs[2];
    uint32_t ways;
};

/* Attention */

enum { PAGE_TOKENS = 64, HEAD_SIZE_LIMIT = 512, KV_GROUP = 32 };

/* One layer's share of a page of keys and values. */
struct kv_shape {
    uint32_t heads, head_size;
    uint32_t bits;   /* 16 for halves, or 8 or 4 for integers with a scale for each KV_GROUP columns */
    uint64_t offset; /* of that share in its page */
};

/* A head's columns, with the zeros that pad it. */
static inline uint32_t kv_width(struct kv_shape kv)
{
    uint32_t step = kv.bits == 16 ? 16 : KV_GROUP;
    return (kv.head_size + step - 1) / step * step;
}

static inline uint64_t kv_head_bytes(struct kv_shape kv)
{
    uint64_t scale_bytes = kv.bits == 16 ? 0 : kv_width(kv) / KV_GROUP * sizeof(uint16_t);
    return (kv_width(kv) * kv.bits / 8 + scale_bytes) * 2 * PAGE_TOKENS;
}

/* The floats that hold one query's unfinished softmax. */
static inline uint32_t kv_carry_width(struct kv_shape kv)
{
    return kv_width(kv) + 32;
}

/* Consecutive rows of a pass that hold consecutive positions of one sequence. */
struct span {
    buffer *const *pages; /* slot s is in pages[s / PAGE_TOKENS] */
    uint32_t row, count;
    uint32_t position, slot; /* of the first row */
    /* Position p is kept in slot p, but for a branch of a tree: from `fork` on it is in detour[p - fork]. */
    uint32_t fork;
    const uint32_t *detour;
    uint32_t
        carried; /* if not zero, the positions below this are in the carry, and their pages are not read */
};

struct attention {
    struct kv_shape kv;
    uint32_t heads;
    uint32_t window; /* how many positions a row sees, its own included; 0 for all */
    float scale;
    const struct span *spans; /* neighbours with the same `pages` share their reads */
    uint32_t span_count;
    struct rows queries, output; /* a row for each head of each row of the pass */
    struct rows carry;           /* likewise, of kv_carry_width; only for stretches */
    const buffer *sinks;         /* for each head, the score of one more key whose value is zero; or NULL */
};

/* A layer's shares of consecutive pages that lie before all of the spans' rows and forks. */
struct stretch {
    const buffer *const *shares;
    uint32_t position, count;
};

/* Recurrences. Each reads its state `from` one buffer and leaves it in another, or the same. */

enum { CONVOLUTION_TAP_LIMIT = 8 };

/* A causal convolution of each column, then SiLU. The state is the last taps - 1 input rows. */
struct convolution {
    struct rows input, output;
    uint32_t taps;
    const buffer *weights; /* a row for each tap, oldest first */
    const buffer *from;
    buffer *to;
};

/* The gated delta rule. The state is a key_size by value_size matrix for each value head. */
struct delta_rule {
    uint32_t key_heads, value_heads, key_size, value_size;
    struct rows input;           /* all queries, all keys, all values */
    struct rows decay, strength; /* a column for each value head, before their activations */
    const buffer *decay_bias, *log_rate;
    struct rows output;
    const buffer *from;
    buffer *to;
};

/* The clamped SiLU is gpt-oss's: x * sigmoid(CLAMPED_SLOPE * x), with the gate held below CLAMPED_LIMIT. It
 * also holds the value within that limit, and adds one to it. */
enum activation { ACTIVATION_SILU, ACTIVATION_GELU_TANH, ACTIVATION_CLAMPED_SILU, ACTIVATION_SIGMOID };
#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F

/* How RoPE pairs the columns of a head. */
enum pairing { PAIRING_HALVES, PAIRING_NEIGHBOURS };

struct region {
    buffer *start;
    uint64_t bytes;
};

/* Raise it with any change to a result's bits, so that keys and values saved before are not mixed in. */
enum { ARITHMETIC_REVISION = 2 };

/* Stands for everything that was enqueued before it was taken. */
typedef uint64_t fence;

/* What products and attention have done so far, to set against the machine's limits. */
struct work_done {
    uint64_t bytes; /* of weights, keys and values */
    uint64_t integer_multiply_adds, float_multiply_adds;
};

struct device {
    const char *name;
    struct work_done done;
    void (*close)(struct device *);

    /* Zeroed memory, charged to the device's ledger. */
    buffer *(*allocate)(struct device *, uint64_t bytes, sl_error *error);
    void (*release)(struct device *, buffer *memory, uint64_t bytes);
    /* Addresses for memory that grows and shrinks. The caller charges what it touches, and discards it. */
    buffer *(*reserve)(struct device *, uint64_t bytes, sl_error *error);
    /* Optional before use. The first touch of a page can cost more than reading it from disk, and this shares
     * that out, where a read would leave it all to the thread that asks. */
    void (*populate)(struct device *, const struct region *regions, uint32_t count);
    void (*discard)(struct device *, buffer *memory, uint64_t bytes);
    void (*unreserve)(struct device *, buffer *memory, uint64_t bytes);
    void (*write)(struct device *, buffer *to, const void *from, uint64_t bytes);
    /* The bytes are there once a later fence has been waited for. */
    void (*read)(struct device *, void *to, const buffer *from, uint64_t bytes);
    void (*copy)(struct device *, buffer *to, const buffer *from, uint64_t bytes);
    fence (*mark)(struct device *);
    void (*wait)(struct device *, fence mark);

    /* Weights as floats. */
    void (*decode)(struct device *, struct rows output, struct weights weights);
    /* Up to PRODUCT_BATCH that do not depend on each other. */
    void (*multiply)(struct device *, const struct product *products, uint32_t count);
    void (*multiply_transposed)(struct device *, const struct transposed_product *product);

    /* In these, the output may be an input. `gain` may be NULL. */
    void (*normalize)(struct device *, struct rows output, struct rows input, const buffer *gain,
                      float epsilon);
    void (*scale)(struct device *, struct rows rows, float factor);
    /* The same, by one of a model's numbers. */
    void (*scale_by)(struct device *, struct rows rows, const buffer *factor);
    /* x = limit * tanh(x / limit) */
    void (*cap)(struct device *, struct rows rows, float limit);
    /* A stride of zero adds one row to all. */
    void (*add)(struct device *, struct rows sum, struct rows addend, float factor);
    /* output = activation(gate) * value */
    void (*gate)(struct device *, struct rows output, struct rows gate, struct rows value,
                 enum activation activation);
    /* A row of `turns` has cosines and then sines, and serves an equal share of `heads`. */
    void (*rotate)(struct device *, struct rows heads, struct rows turns, enum pairing pairing);
    /* Output row i is the sum, in order, of its `each` picks of `input` times their weights. */
    void (*blend)(struct device *, struct rows output, struct rows input, const uint32_t *picks,
                  const float *weights, uint32_t each);

    /* Puts the spans' rows of keys and values in their slots. */
    void (*remember)(struct device *, const struct attention *attention, struct rows keys,
                     struct rows values);
    /* Adds a stretch to the carry of one sequence's spans. Where stretches are cut changes no result. */
    void (*attend_stretch)(struct device *, const struct attention *attention, struct stretch stretch);
    void (*attend)(struct device *, const struct attention *attention);
    void (*move_slot)(struct device *, buffer *const *pages, struct kv_shape kv, uint32_t to, uint32_t from);

    void (*convolve)(struct device *, const struct convolution *convolution);
    void (*recur)(struct device *, const struct delta_rule *rule);
};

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
