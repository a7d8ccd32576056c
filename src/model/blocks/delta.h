/* What a sequence needs to know of Gated DeltaNet layers. */
#pragma once

#include "model/sequence.h"

/* For one layer: the convolution's last inputs, then a matrix for each value head. */
uint64_t delta_state_bytes(const struct description *description);

/* The floats of a row's projections that its step of the recurrence depends on. */
uint32_t delta_log_width(const struct description *description);

/* Makes the working state that after tentative row `last`, from the log. */
bool delta_replay(struct sequence *sequence, int32_t last, sl_error *error);
