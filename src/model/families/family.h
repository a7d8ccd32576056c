/* A family is its defaults, and a function that reads what sets it apart from Llama. */
#pragma once

#include "model/description.h"
#include "model/families/settings.h"

struct family {
    const char *model_type;   /* in config.json, with or without "_text" after it */
    const char *architecture; /* in GGUF, or NULL; the first family that names one reads its files */
    /* A size that is not zero here may be left out of the settings. */
    struct description defaults;
    /* Runs after the settings that all families share. May be NULL. */
    void (*describe)(struct settings *settings, struct description *description);
};

extern const struct family ernie4_5_family, gemma3_family, gemma4_family, gemma4_unified_family, glm_family,
    glm4_family, glm4_moe_family, glm4v_moe_family, gpt_oss_family, granitemoe_family, helium_family,
    hunyuan_family, llama_family, mistral_family, mixtral_family, olmo2_family, olmoe_family, phi3_family,
    qwen2_family, qwen3_family, qwen3_moe_family, qwen3_5_family, seed_oss_family;

/* NULL past the last. Those of one architecture are neighbours. */
const struct family *family_at(size_t index);

/* Reads how a RoPE is scaled from `parameters`, an object in config.json or NULL. GGUF has one set of keys.
 */
void describe_rope(struct settings *settings, json_object *parameters, uint32_t head_size, struct rope *rope);

/* Applies `layer_types`, or GGUF's list of the layers that slide. Without it, every `period`th layer has full
 * attention and the others are `usual`. */
void describe_layer_types(struct settings *settings, struct description *description, const char *usual,
                          uint32_t period);

/* Makes every layer's feed-forward block one of experts. */
void describe_experts(struct settings *settings, struct description *description, uint32_t width);

/* Gives the layers from `first` on a sliding window, unless its width is zero. */
void describe_window(struct description *description, uint32_t width, uint32_t first);
