/* The keys of a packed file's header, and the checks that they give the model back when they are read. */
#pragma once

#include "chat/template/source.h"
#include "format/gguf_writer.h"
#include "model/families/family.h"
#include "model/layout.h"

/* What GGUF's readers support in an architecture, beyond its plainest model. */
enum {
    ARCH_QKV_BIASES = 1 << 0,
    ARCH_ALL_BIASES = 1 << 1,
    ARCH_ROPE_DIVISORS = 1 << 2,
    ARCH_LONG_ROPE = 1 << 3,
    ARCH_PARTIAL_ROPE = 1 << 4,
    ARCH_MULTIPLIERS = 1 << 5,
    ARCH_WINDOWS = 1 << 6,
    ARCH_FUSED_ATTENTION = 1 << 7,
    ARCH_FUSED_EXPERTS = 1 << 8,
    ARCH_ROUTER_SETTINGS = 1 << 9,
    ARCH_OWN_OUTPUT = 1 << 10, /* the output matrix cannot be tied to the embeddings */
    ARCH_DENSE_ONLY = 1 << 11, /* the family's MoE models have another architecture, later in the table */
};

/* How a family is written. A family has one only after llama.cpp has been seen to compute the same logits
 * from the packed file, since a config does not tell what other readers assume of an architecture. */
struct pack_arch {
    const struct family *family;
    unsigned features;
    /* Writes the keys that only this architecture has, or refuses the model. May be NULL. */
    bool (*put_arch_keys)(const struct model_config *config, struct gguf_writer *writer, sl_error *error);
};

/* Both return NULL for a family that cannot be packed. */
const struct pack_arch *form_find(const char *model_type);
const struct pack_arch *pack_arch_of(const struct model_config *config, sl_error *error);

/* Writes only the keys that every reader honours, so a setting that some would ignore fails the check. */
bool metadata_put_config(const struct model_layout *layout, const struct pack_arch *arch,
                         struct gguf_writer *writer, sl_error *error);
bool metadata_check_config(const struct model_config *original, const struct model_config *packed,
                           sl_error *error);

/* Whether the context is longer than a sliding window that is written, but that llama.cpp ignores. */
bool metadata_window_is_ignored(const struct model_config *config, const struct pack_arch *arch);

/* GGUF has no keys for some RoPE scalings. A tensor then holds a divisor for each pair's frequency. */
struct rope_divisors {
    const char *name;
    uint32_t count;
    float values[HEAD_DIM_LIMIT / 2];
};

enum { DIVISOR_TENSOR_LIMIT = 2 };

/* Returns how many such tensors the RoPE needs. */
unsigned metadata_rope_divisors(const struct rope *rope, struct rope_divisors lists[DIVISOR_TENSOR_LIMIT]);

void metadata_put_templates(const struct chat_source *source, struct gguf_writer *writer);

/* Fails if a template uses a special token that differs between the two. */
bool metadata_check_templates(const struct chat_source *original, const struct chat_source *packed,
                              sl_error *error);

bool metadata_put_sampling(const struct catalog *catalog, uint32_t vocab_size, struct gguf_writer *writer,
                           sl_error *error);
