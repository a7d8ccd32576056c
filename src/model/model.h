/* A model that is ready to run: a blueprint with a device and a store. One thread uses it at a time. */
#pragma once

#include "kv/sequence.h"
#include "model/layout.h"
#include "store/store.h"

/* Memory that is handed out in order and taken back in reverse. Without a base it only counts. */
struct scratch {
    buffer *base;
    uint64_t size, used, peak;
};

/* The next spilled page that a pass has to ask for. */
struct kv_stream_cursor {
    uint32_t layer, run;
    size_t page; /* counted from the sequence's first */
};

struct model {
    const struct model_layout *layout;
    const struct model_config *config;
    struct device *device;
    struct ledger *ledger; /* the host's */
    struct store *store;
    buffer *vectors;
    float frequencies[ROPE_LIMIT][HEAD_DIM_LIMIT / 2];
    struct scratch device_scratch, host_scratch;
    uint32_t roomy_passes; /* in a row that needed far less scratch than there is */
    struct rows logits;    /* in the scratch, as is the host's copy of one row */
    float *host_logits;
    sl_token listed_tokens[TOP_K_CAPACITY];

    struct kv_cache kv;
    struct kv_stream_cursor kv_stream;
};

/* All the arguments must outlive the model. */
struct model *model_open(const struct model_layout *layout, struct source *source, struct device *device,
                         struct ledger *ledger, sl_error *error);
void model_close(struct model *model);

/* What model_open charges to the ledger besides the store's extents, and the host's part of that. */
uint64_t model_bytes(const struct model_layout *layout);
uint64_t model_heap_bytes(const struct model_layout *layout);

/* Stands for all that decides what the model's KV pages hold, but for their text. */
bool model_fingerprint(const struct model *model, const char *kernels, uint64_t *key, sl_error *error);

/* Makes each scratch at least this large, and gives back one that has been far larger for a while. */
bool model_fit_scratch(struct model *model, uint64_t device_bytes, uint64_t host_bytes, sl_error *error);
void model_drop_scratch(struct model *model);

static inline const buffer *model_vector(const struct model *model, struct vector vector)
{
    return buffer_at(model->vectors, vector.offset);
}
