/* A model that is ready to run: a layout with a device, a store and a KV cache. One thread uses it. */
#pragma once

#include "kv/sequence.h"
#include "model/layout.h"
#include "store/store.h"

/* A stack allocator for a pass. Without a base it only measures. */
struct scratch {
    buffer *base;
    uint64_t size, used, peak;
};

struct model {
    const struct model_layout *layout;
    const struct model_config *config;
    struct device *device;
    struct device *cpu;    /* beside a GPU, if it runs some of the experts; or NULL */
    struct ledger *ledger; /* the host's */
    struct store *store;
    buffer *vectors;                                   /* every struct vector of the layout */
    buffer *host_vectors;                              /* the same for `cpu`, if the experts have biases */
    uint32_t *integers;                                /* every struct integers of the layout */
    float frequencies[ROPE_LIMIT][HEAD_DIM_LIMIT / 2]; /* of each of the layout's RoPEs */
    struct scratch device_scratch, host_scratch;
    buffer *host_scratch_on_device; /* with a device that has memory of its own, which reaches it there */
    uint32_t small_passes;          /* consecutive passes that needed far less scratch than there is */
    struct rows logits;             /* [rows, vocab_size], in the device's scratch */
    float *host_logits;             /* [vocab_size], in the host's scratch */
    sl_token top_tokens[TOP_K_CAPACITY];
    struct kv_cache kv;
};

/* All the arguments must outlive the model. */
struct model *model_open(const struct model_layout *layout, struct source *source, struct device *device,
                         struct ledger *ledger, sl_error *error);
void model_close(struct model *model);

/* Lets the CPU run a share of the experts that a GPU lacks: `forced_share` of them, or if that is negative as
 * many as pay. `cpu` must outlive the model. */
bool model_share_experts(struct model *model, struct device *cpu, unsigned threads, double forced_share,
                         sl_error *error);
/* What that charges to the host's ledger. */
uint64_t model_sharing_bytes(const struct model_layout *layout);

/* What model_open charges to the ledger besides the store's extents, and the host's part of that. */
uint64_t model_bytes(const struct model_layout *layout);
uint64_t model_heap_bytes(const struct model_layout *layout);

/* A hash of everything but the tokens that decides what the model's KV pages hold. */
bool model_fingerprint(const struct model *model, const char *kernels, uint64_t *key, sl_error *error);

/* Makes each scratch at least this large. It also shrinks scratch that has been far too large for a while. */
bool model_fit_scratch(struct model *model, uint64_t device_bytes, uint64_t host_bytes, sl_error *error);
void model_drop_scratch(struct model *model);

/* NULL for an empty vector. */
static inline const buffer *model_vector(const struct model *model, struct vector vector)
{
    return vector.length ? buffer_at(model->vectors, vector.offset) : NULL;
}

/* Where the device reaches a part of the host's scratch. */
static inline buffer *model_host_on_device(const struct model *model, const void *memory)
{
    return buffer_at(model->host_scratch_on_device,
                     (uint64_t)((const uint8_t *)memory - cpu_memory(model->host_scratch.base)));
}

static inline struct rows model_rows_on_device(const struct model *model, struct rows rows)
{
    rows.data = model_host_on_device(model, rows.data);
    return rows;
}
