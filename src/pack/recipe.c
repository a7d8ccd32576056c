#include "pack/recipe.h"

#include "base/arith.h"

#include <strings.h>

enum { FILE_F32 = 0, FILE_F16 = 1, FILE_Q8_0 = 7, FILE_Q4_K_M = 15, FILE_BF16 = 32 };

static const struct quant_recipe unquantized;
static const struct quant_recipe recipes[] = {
    {"q8_0", FILE_Q8_0, DTYPE_Q8_0, DTYPE_Q8_0},
    {"q4_k_m", FILE_Q4_K_M, DTYPE_Q4_K, DTYPE_Q6_K},
};

const struct quant_recipe *recipe_find(const char *name, sl_error *error)
{
    if (!name)
        return &unquantized;
    for (size_t i = 0; i < COUNT_OF(recipes); i++)
        if (strcasecmp(recipes[i].name, name) == 0)
            return &recipes[i];
    error_set(error, SL_ERROR_ARGUMENT, "there is no quantization '%.40s'; choose q8_0 or q4_k_m", name);
    return NULL;
}

uint32_t recipe_file_type(const struct quant_recipe *recipe, enum dtype original)
{
    if (recipe->name)
        return recipe->file_type;
    if (original == DTYPE_BF16)
        return FILE_BF16;
    return original == DTYPE_F16 ? FILE_F16 : FILE_F32;
}

/* These matrices get more bits: the output, and the value and down projections in the first and last eighth
 * of the layers and in every third layer between. */
static bool is_sensitive(const struct model_config *cfg, struct tensor_key key)
{
    uint32_t layers = cfg->layer_count;
    bool values =
        key.role == TENSOR_VALUE || key.role == TENSOR_QUERY_KEY_VALUE ||
        (key.role == TENSOR_RECURRENT_INPUT && cfg->layers[key.layer].blocks[MIXER] == BLOCK_GATED_DELTANET);
    bool down = key.role == TENSOR_DOWN || key.role == TENSOR_SHARED_DOWN || key.role == TENSOR_EXPERTS_DOWN;
    if (!values && !down)
        return key.role == TENSOR_OUTPUT;
    return key.layer < layers / 8 || key.layer >= layers * 7 / 8 || (key.layer - layers / 8) % 3 == 2;
}

static enum dtype preferred(const struct quant_recipe *recipe, const struct model_config *cfg,
                            struct tensor_key key)
{
    /* Beside eight large experts, as in Mixtral, more bits for attention cost almost nothing. */
    if (cfg->moe.experts == 8 && (key.role == TENSOR_KEY || key.role == TENSOR_VALUE))
        return DTYPE_Q8_0;
    if (cfg->moe.experts == 8 && key.role == TENSOR_ATTENTION_OUTPUT)
        return recipe->sensitive;
    return is_sensitive(cfg, key) ? recipe->sensitive : recipe->usual;
}

static bool fits(enum dtype type, uint32_t columns)
{
    return columns % dtypes[type].block_length == 0;
}

enum dtype recipe_choose_type(const struct quant_recipe *recipe, const struct model_config *config,
                              struct tensor_key key, enum dtype original, uint32_t columns)
{
    if (key.role == TENSOR_ROUTER)
        return DTYPE_F32;
    if (!recipe->name || key.role == TENSOR_PER_LAYER_PROJECTION || !fits(DTYPE_Q8_0, columns))
        return original;
    enum dtype type = preferred(recipe, config, key);
    if (fits(type, columns))
        return type;
    return type == DTYPE_Q4_K ? DTYPE_Q5_0 : DTYPE_Q8_0;
}
