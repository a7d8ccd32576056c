/* Which type each matrix gets. */
#pragma once

#include "model/names.h"

struct mixture {
    const char *name; /* NULL keeps the checkpoint's types */
    uint32_t file_type;
    enum dtype usual, finer;
};

const struct mixture *mixture_find(const char *name, sl_error *error);

/* The number for general.file_type. `original` is the type of the checkpoint's matrices. */
uint32_t mixture_file_type(const struct mixture *mixture, enum dtype original);

/* A tied embedding counts as TENSOR_OUTPUT. */
enum dtype mixture_choose(const struct mixture *mixture, const struct model_config *config,
                          struct tensor_key key, enum dtype original, uint32_t columns);
