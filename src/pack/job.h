/* One conversion, and the steps that pack.c takes it through. Only pack/ uses this header. */
#pragma once

#include "base/staged.h"
#include "chat/template/source.h"
#include "format/gguf.h"
#include "model/families/family.h"
#include "model/layout.h"
#include "pack/pack.h"
#include "pack/recipe.h"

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
    bool (*put_arch_keys)(const struct model_config *config, struct gguf_writer *writer);
};

/* GGUF has no keys for some RoPE scalings. A tensor then holds a divisor for each pair's frequency. */
struct rope_divisors {
    const char *name;
    uint32_t count;
    float values[HEAD_DIM_LIMIT / 2];
    uint64_t offset; /* from the end of the header */
};

enum { DIVISOR_TENSOR_LIMIT = 2 };

/* Reorders Gated DeltaNet's value heads from the checkpoint's [key_heads, group] to GGUF's [group,
 * key_heads]. They are the rows or columns from `first` on. A `head_dim` of 0 changes nothing. */
struct head_order {
    uint32_t first, head_dim, key_heads, group;
    bool of_columns;
};

enum weight_transform { TRANSFORM_NONE, TRANSFORM_ADD_ONE, TRANSFORM_NEGATIVE_EXP };

/* An output tensor of [stack, rows, columns]. A vector is a matrix of one column. */
struct packed_tensor {
    struct tensor_key source;
    enum dtype from, to;
    uint32_t stack, rows, columns;
    /* Matrix i starts `start + i * stride` weights into the source. With no stride, it is expert i's own
     * tensor. */
    uint64_t start, stride;
    /* If not zero, the source alternates the rows of `interleave` matrices. It is then transposed, or in
     * MXFP4. */
    uint32_t interleave, interleave_index;
    bool transposed;
    struct head_order order;
    enum weight_transform transform;
    uint64_t offset; /* from the end of the header */
};

struct pack_job {
    const struct catalog *catalog;
    const struct tokenizer *tokenizer;
    const sl_pack_options *options;
    const struct quant_recipe *recipe;
    struct model_layout *layout;
    const struct pack_arch *arch;
    struct chat_source chat;
    struct tensor_names source;
    struct ARRAY_OF(struct packed_tensor) tensors;
    struct rope_divisors divisors[DIVISOR_TENSOR_LIMIT]; /* computed, not read from the checkpoint */
    /* If not zero, the head_dim of queries and keys whose rows go from NeoX order to interleaved order. */
    uint32_t interleaved_head;
    struct gguf_writer writer;
    struct staged file;
    sl_error *error;
};

/* Sets `arch` and `divisors`, and starts the header with all its keys. It writes only the keys that every
 * reader honours, so a setting that some would ignore fails the check. */
bool metadata_write(struct pack_job *job);

/* Sets `source` and `tensors`, and lists the tensors and the divisors in the header. */
bool tensor_plan_make(struct pack_job *job);

/* Reads the file's header back, refuses a setting that did not survive, and sets `interleaved_head`. */
bool metadata_check(struct pack_job *job);

/* Tells the observer where llama.cpp will differ from the checkpoint. */
void metadata_notify(const struct pack_job *job);

bool convert_tensors(const struct pack_job *job);
