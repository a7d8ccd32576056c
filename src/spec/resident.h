/* A drafter's weights. They are never streamed: they are in memory whole, or not at all. */
#pragma once

#include "model/model.h"
#include "spec/quantize_on_load.h"
#include "store/io/reader.h"

/* What a drafter is given to run on. All of it must outlive the drafter. */
struct drafter_env {
    struct device *device;
    struct ledger *ledger;
    struct reader_options reading;
    uint64_t *bytes_read; /* is added to */
};

/* A zeroed one with its first three members set is not loaded. */
struct resident {
    const struct quantized_view *quantized;
    const struct model_layout *layout;
    struct drafter_env env;

    struct source *disk, *source;
    struct model *model;
    uint64_t counted;
};

/* Makes a blueprint that was bound to the narrowing's catalog fit for this. */
void resident_adopt(struct model_layout *layout, const struct quantized_view *quantized);

/* What loading charges to the ledger. */
uint64_t resident_bytes(const struct model_layout *layout);

/* Matrices are read at their first use. Unload even after a failure. */
bool resident_load(struct resident *self, sl_error *error);
void resident_unload(struct resident *self);

/* Reports what it has read since the last call. */
void resident_count_reads(struct resident *self);
