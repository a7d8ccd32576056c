#include "spec/resident.h"

void resident_adopt(struct model_layout *layout, const struct quantized_view *quantized)
{
    layout->weight_index.resident = true;
    /* Vectors are read from the files as they are, even a stack of biases that looks like a matrix. */
    for (size_t i = 0; i < layout->vectors.count; i++) {
        const struct tensor **tensor = &layout->vectors.items[i].tensor;
        *tensor = *tensor ? catalog_find(quantized->original, (*tensor)->name) : NULL;
    }
}

uint64_t resident_bytes(const struct model_layout *layout)
{
    return READER_BYTES + quantized_view_source_bytes() + model_bytes(layout) +
           ledger_cost(weight_index_smallest(&layout->weight_index));
}

bool resident_load(struct resident *self, sl_error *error)
{
    const struct catalog *catalog = self->layout->catalog;
    struct drafter_env *env = &self->env;
    if (!ledger_charge(env->ledger, READER_BYTES, error))
        return false;
    self->disk = reader_open(catalog->files, catalog->file_count, env->reading, error);
    if (!self->disk) {
        ledger_credit(env->ledger, READER_BYTES);
        return false;
    }
    self->source = quantized_view_open(self->quantized, self->disk, env->ledger, error);
    if (self->source)
        self->model = model_open(self->layout, self->source, env->device, env->ledger, error);
    if (!self->model)
        return false;
    self->model->kv.spill_options =
        (struct spill_options){.reading = env->reading, .bytes_read = &self->disk->bytes_requested};
    return true;
}

void resident_unload(struct resident *self)
{
    model_close(self->model);
    if (self->source)
        self->source->close(self->source);
    if (self->disk) {
        self->disk->close(self->disk);
        ledger_credit(self->env.ledger, READER_BYTES);
    }
    *self = (struct resident){self->quantized, self->layout, .env = self->env};
}

void resident_count_reads(struct resident *self)
{
    *self->env.bytes_read += self->disk->bytes_requested - self->counted;
    self->counted = self->disk->bytes_requested;
}
