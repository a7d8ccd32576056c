/* A drafter's weights. They are never streamed: they are in memory whole, or not at all.
 *
 * Matrices of floats are quantized as they load, which saves memory and time and hardly changes the
 * acceptance rate. A quantized view of the catalog gives each such matrix an offset past the end of its file.
 * When the store asks for such an offset, the floats are read and quantized. Nothing is written to disk. */
#pragma once

#include "model/model.h"
#include "store/io/reader.h"

struct quantized_view {
    struct catalog catalog; /* a copy of the original, except for `tensors` */
    const struct catalog *original;
};

/* Tall matrices become `tall_type`, which is Q8_0 or Q5_0, and the others Q8_0. */
bool quantized_view_init(struct quantized_view *view, const struct catalog *original, enum dtype tall_type,
                         sl_error *error);
void quantized_view_free(struct quantized_view *view);

/* What the buffers for quantizing charge to the ledger, and the heap that a view holds. */
uint64_t quantized_view_source_bytes(void);
uint64_t quantized_view_bytes(const struct quantized_view *view);

/* What a drafter runs on. All of it must outlive the drafter. */
struct drafter_env {
    struct device *device;
    struct ledger *ledger;
    struct reader_options reading;
    uint64_t *bytes_read; /* the drafter adds its reads to this */
};

/* Set `view`, `layout` and `env`, and leave the rest zeroed. It must not move while it is loaded. */
struct resident {
    const struct quantized_view *view;
    const struct model_layout *layout;
    struct drafter_env env;

    struct source *disk;
    uint8_t *buffers; /* for floats on their way to being quantized */
    struct model *model;
    uint64_t bytes_counted;
};

/* Marks a layout that was bound to the view's catalog as resident. */
void resident_adopt(struct model_layout *layout, const struct quantized_view *view);

/* What loading charges to the ledger. */
uint64_t resident_bytes(const struct model_layout *layout);

/* Matrices are read at their first use. Call resident_unload even after a failure. */
bool resident_load(struct resident *self, sl_error *error);
void resident_unload(struct resident *self);

/* Adds the reads since the last call to the env's count. */
void resident_count_reads(struct resident *self);
