/* A family is its defaults, and up to two functions that read what sets it apart from Llama. config.h
 * explains the two stages. */
#pragma once

#include "model/rope.h"

struct family {
    const char *model_type;   /* in config.json, with or without "_text" after it */
    const char *architecture; /* in GGUF, or NULL; the first family that names one reads its files */
    /* A size that is not zero here may be left out of the metadata. */
    struct model_config defaults;
    /* Runs after the keys that all families share are read. May be NULL. */
    void (*configure)(struct settings *meta, struct model_config *cfg);
    /* Then runs for each layer in turn, with its index in meta->layer. Without it, a sliding window applies
     * to every layer, or to those that layer_has_type picks if there is a sliding_period. */
    void (*configure_layer)(struct settings *meta, const struct model_config *cfg,
                            struct layer_config *layer);
    uint32_t sliding_period;
    const struct family *same_as; /* in place of all but the names, for a family that only renames another */
};

extern const struct family apertus_family, deepseek_v2_family, deepseek_v3_family, ernie4_5_family,
    gemma3_family, gemma4_family, gemma4_unified_family, glm_family, glm4_family, glm4_moe_family,
    glm4_moe_lite_family, glm4v_moe_family, gpt_oss_family, granitemoe_family, helium_family, hunyuan_family,
    internlm3_family, kimi_k2_family, kimi_k25_family, lfm2_family, lfm2_moe_family, lfm2_vl_family,
    llama_family, mimo_family, mistral_family, mixtral_family, muse_glimmer_family, nanbeige_family,
    nemotron_h_family, nemotron_h_moe_family, olmo2_family, olmoe_family, phi3_family, qwen2_family,
    qwen3_family, qwen3_moe_family, qwen3_5_family, qwen3_5_moe_family, seed_oss_family, telechat3_family,
    youtu_family, youtu_llm_family;

/* Returns NULL past the last family. Families of one architecture are listed next to each other. */
const struct family *family_at(size_t index);
const struct family *family_find(const struct catalog *catalog, sl_error *error);

/* The rest is for the families' own functions. */

/* Values of GGUF's expert_gating_func. */
enum { GGUF_SOFTMAX = 1, GGUF_SIGMOID };

/* Reads the counts of experts, and so makes the layers MoE. Call the next two after it. */
void configure_experts(struct settings *meta, struct model_config *cfg, uint32_t intermediate_size);
void configure_sigmoid_router(struct settings *meta, struct moe_config *moe);
void configure_shared_experts(struct settings *meta, struct moe_config *moe);
uint32_t moe_intermediate_size_of(struct settings *meta);

/* Fails if config.json has no RoPE scaling. For these families transformers would assume one. */
void require_rope_scaling(struct settings *meta);
/* Fails, and returns false, unless the list under `key`, of this length, has an entry for each layer. */
bool require_layer_list(struct settings *meta, const struct model_config *cfg, const char *key,
                        size_t length);

bool layer_has_tensor(const struct settings *meta, uint32_t layer, const char *gguf_name);

/* Whether the layer at meta->layer is of `type` and not "full_attention", by `layer_types` or GGUF's list of
 * sliding layers. With no list, every `period`th layer has full attention. Other types are refused. */
bool layer_has_type(struct settings *meta, const struct model_config *cfg, const char *type, uint32_t period);

/* Gives a layer the model's sliding window. */
void layer_slide(struct settings *meta, const struct model_config *cfg, struct layer_config *layer);
