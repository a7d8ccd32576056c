/* What stands behind sl_engine. */
#pragma once

#include "api/model.h"
#include "engine/engine.h"

struct sl_engine {
    const sl_model *model;
    sl_observer observer;
    struct budget budget;
    struct engine *engine;
    struct generation last;
};

/* As sl_engine_open, with some of the budget set aside for the caller. */
sl_engine *api_engine_open(const sl_model *model, const sl_engine_options *options, uint64_t host_bytes,
                           sl_error *error);

/* Frees the tokens of the last request. */
void api_forget_last(sl_engine *self);
