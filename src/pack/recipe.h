/* Quantization recipes: which type each matrix is written in. */
#pragma once

#include "model/names.h"

struct quant_recipe {
    const char *name; /* NULL for the recipe that keeps the checkpoint's types */
    uint32_t file_type;
    enum dtype usual, sensitive;
};

const struct quant_recipe *recipe_find(const char *name, sl_error *error);

/* The number for general.file_type. `original` is the type of the checkpoint's matrices. */
uint32_t recipe_file_type(const struct quant_recipe *recipe, enum dtype original);

/* Pass a tied embedding as TENSOR_OUTPUT. */
enum dtype recipe_choose_type(const struct quant_recipe *recipe, const struct model_config *config,
                              struct tensor_key key, enum dtype original, uint32_t columns);
