#include "spec/resident.h"

void resident_adopt(struct blueprint *blueprint, const struct narrowing *narrowing)
{
    blueprint->inventory.resident = true;
    /* Vectors are read from the files as they are, even a stack of biases that looks like a matrix. */
    for (size_t i = 0; i < blueprint->vectors.count; i++) {
        const struct tensor **tensor = &blueprint->vectors.items[i].tensor;
        *tensor = *tensor ? catalog_find(narrowing->original, (*tensor)->name) : NULL;
    }
}

uint64_t resident_bytes(const struct blueprint *blueprint)
{
    return READER_BYTES + narrowing_source_bytes() + model_bytes(blueprint) +
           ledger_cost(inventory_smallest(&blueprint->inventory));
}

bool resident_load(struct resident *self, sl_error *error)
{
    const struct catalog *catalog = self->blueprint->catalog;
    struct premises *premises = &self->premises;
    if (!ledger_charge(premises->ledger, READER_BYTES, error))
        return false;
    self->disk = reader_open(catalog->files, catalog->file_count, premises->reading, error);
    if (!self->disk) {
        ledger_credit(premises->ledger, READER_BYTES);
        return false;
    }
    self->source = narrowing_open(self->narrowing, self->disk, premises->ledger, error);
    if (self->source)
        self->model = model_open(self->blueprint, self->source, premises->device, premises->ledger, error);
    if (!self->model)
        return false;
    self->model->spill_options =
        (struct spill_options){.reading = premises->reading, .bytes_read = &self->disk->bytes_requested};
    return true;
}

void resident_unload(struct resident *self)
{
    model_close(self->model);
    if (self->source)
        self->source->close(self->source);
    if (self->disk) {
        self->disk->close(self->disk);
        ledger_credit(self->premises.ledger, READER_BYTES);
    }
    *self = (struct resident){self->narrowing, self->blueprint, .premises = self->premises};
}

void resident_count_reads(struct resident *self)
{
    *self->premises.bytes_read += self->disk->bytes_requested - self->counted;
    self->counted = self->disk->bytes_requested;
}
