/* What measuring speeds and checking the machine share. */
#pragma once

#include "api/model.h"
#include "plan/probe/speeds.h"

/* The caller's options, with the observer and the number of threads filled in. It must not move. */
struct settled {
    sl_engine_options options;
    sl_observer observer;
};

bool api_settle(struct settled *settled, const sl_engine_options *given, sl_error *error);

bool api_check_seconds(double seconds, sl_error *error);

/* Measures for any model, and saves the speeds unless the trials were small, brief or crowded. */
bool api_measure_all(struct speeds_order order, struct sl_speeds *out, sl_error *error);
