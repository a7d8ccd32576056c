/* Makes a model in floats look as if its matrices were quantized, which saves a drafter's memory and time and
 * hardly changes its guesses. Each matrix gets an address past the end of its file, and a source that is
 * asked for such an address reads the floats and quantizes them. Nothing is written. */
#pragma once

#include "format/catalog.h"
#include "store/io/source.h"

struct quantized_view {
    struct catalog catalog; /* the original's, but for `tensors` */
    const struct catalog *original;
};

/* Tall matrices become `tall_type`, which is Q8_0 or Q5_0, and the others Q8_0. */
bool quantized_view_init(struct quantized_view *quantized, const struct catalog *original,
                         enum dtype tall_type, sl_error *error);
void quantized_view_free(struct quantized_view *quantized);

/* What the source charges to the ledger, and the heap that the narrowing holds. */
uint64_t quantized_view_source_bytes(void);
uint64_t quantized_view_bytes(const struct quantized_view *quantized);

/* Serves the narrowed catalog's ranges from `disk`, which it does not close. */
struct source *quantized_view_open(const struct quantized_view *quantized, struct source *disk,
                                   struct ledger *ledger, sl_error *error);
