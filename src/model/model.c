#include "model/model.h"

#include "backend/cpu/kernels.h"
#include "model/rope.h"
#include "model/tensors.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

uint64_t model_heap_bytes(const struct model_layout *layout)
{
    return sizeof *layout +
           layout->config.layer_count * (sizeof *layout->layers + sizeof *layout->config.layers) +
           layout->vectors.capacity * sizeof *layout->vectors.items + store_heap_bytes(&layout->weight_index);
}

uint64_t model_bytes(const struct model_layout *layout)
{
    return model_heap_bytes(layout) + ledger_cost(layout->vector_bytes);
}

/* Loads in pieces, since a layer's expert biases take megabytes that are not charged to the ledger. */
static bool load_vector(struct model *model, const struct vector_source *source, sl_error *error)
{
    enum { PIECE = 4 * SUPER_BLOCK };
    float stored[PIECE * CONV_KERNEL_LIMIT] = {0}, values[PIECE];
    uint32_t ways = MAX(source->interleave, 1), length = source->vector.length / ways;
    for (uint32_t first = 0; first < length; first += PIECE) {
        uint32_t count = MIN(length - first, PIECE);
        if (source->tensor &&
            !tensor_read(model->layout->catalog, source->tensor, stored, first * ways, count * ways, error))
            return false;
        for (uint32_t way = 0; way < ways; way++) {
            for (uint32_t i = 0; i < count; i++) {
                float value = source->tensor ? stored[i * ways + way] : source->constant;
                values[i] = source->add_one ? 1 + value : value;
            }
            uint64_t offset = source->vector.offset + sizeof *values * (way * length + first);
            model->device->write(model->device, buffer_at(model->vectors, offset), values,
                                 count * sizeof *values);
        }
    }
    return true;
}

static bool load_ropes(struct model *model, sl_error *error)
{
    const struct model_layout *layout = model->layout;
    uint32_t divided = layout->rope_divisors ? model->config->attention.rope.dims / 2 : 0;
    float divisors[HEAD_DIM_LIMIT / 2];
    if (divided && !tensor_read(layout->catalog, layout->rope_divisors, divisors, 0, divided, error))
        return false;
    for (unsigned rope = 0; rope < layout->rope_count; rope++) {
        rope_frequencies(layout->ropes[rope], layout->short_rope, model->frequencies[rope]);
        for (uint32_t i = 0; i < divided && !layout->ropes[rope]->undivided; i++)
            model->frequencies[rope][i] /= divisors[i];
    }
    return true;
}

static bool load(struct model *model, struct source *source, sl_error *error)
{
    const struct model_layout *layout = model->layout;
    model->vectors = model->device->allocate(model->device, layout->vector_bytes, error);
    if (!model->vectors)
        return false;
    for (size_t i = 0; i < layout->vectors.count; i++)
        if (!load_vector(model, &layout->vectors.items[i], error))
            return false;
    if (load_ropes(model, error))
        model->store = store_open(&layout->weight_index, source, model->device, model->ledger, error);
    return model->store != NULL;
}

struct model *model_open(const struct model_layout *layout, struct source *source, struct device *device,
                         struct ledger *ledger, sl_error *error)
{
    struct model *model = allocate(1, sizeof *model, error);
    if (!model || !ledger_charge(ledger, model_heap_bytes(layout), error)) {
        free(model);
        return NULL;
    }
    *model = (struct model){.layout = layout, .config = &layout->config, .device = device, .ledger = ledger};
    model->kv = (struct kv_cache){.layout = &layout->kv,
                                  .device = device,
                                  .host_ledger = ledger,
                                  .spill_options.bytes_read = &source->bytes_requested};
    if (load(model, source, error))
        return model;
    model_close(model);
    return NULL;
}

/* The files' inodes and times reveal any edit. On a read-only image those are the same for every model, so a
 * sample of the weights is hashed too. */
bool model_fingerprint(const struct model *model, const char *kernels, uint64_t *key, sl_error *error)
{
    const struct model_layout *layout = model->layout;
    const struct aux_layers *aux_layers = &layout->aux_layers;
    const uint32_t arithmetic[] = {ARITHMETIC_REVISION, layout->kv.bits, layout->short_rope};
    if (!catalog_sample(layout->catalog, key, error))
        return false;
    *key = catalog_fingerprint(layout->catalog, *key);
    *key = XXH3_64bits_withSeed(SLUICE_VERSION, sizeof SLUICE_VERSION, *key);
    *key = XXH3_64bits_withSeed(kernels, strlen(kernels), *key);
    *key = XXH3_64bits_withSeed(arithmetic, sizeof arithmetic, *key);
    *key = XXH3_64bits_withSeed(model->frequencies, sizeof model->frequencies, *key);
    *key = XXH3_64bits_withSeed(aux_layers->depths, aux_layers->count * sizeof *aux_layers->depths, *key);
    return true;
}

void model_drop_scratch(struct model *model)
{
    model->device->release(model->device, model->device_scratch.base, model->device_scratch.size);
    ledger_unmap(model->ledger, model->host_scratch.base, model->host_scratch.size);
    model->device_scratch = model->host_scratch = (struct scratch){0};
}

bool model_fit_scratch(struct model *model, uint64_t device_bytes, uint64_t host_bytes, sl_error *error)
{
    /* Shrinking waits, since drafts vary in size, and each resize costs new pages and moves weights in or
     * out. */
    enum { PASSES_BEFORE_SHRINKING = 64 };
    uint64_t held = model->device_scratch.size + model->host_scratch.size;
    model->small_passes = held > 4 * (device_bytes + host_bytes) ? model->small_passes + 1 : 0;
    if (device_bytes <= model->device_scratch.size && host_bytes <= model->host_scratch.size &&
        model->small_passes < PASSES_BEFORE_SHRINKING)
        return true;

    model_drop_scratch(model);
    model->device_scratch.base = model->device->allocate(model->device, device_bytes, error);
    if (!model->device_scratch.base)
        return false;
    model->device_scratch.size = device_bytes;
    model->host_scratch.base = ledger_map(model->ledger, host_bytes, error);
    model->host_scratch.size = model->host_scratch.base ? host_bytes : 0;
    return model->host_scratch.base != NULL;
}

void model_close(struct model *model)
{
    if (!model)
        return;
    spill_close(model->kv.spill);
    store_close(model->store);
    model_drop_scratch(model);
    model->device->release(model->device, model->vectors, model->layout->vector_bytes);
    ledger_credit(model->ledger, model_heap_bytes(model->layout));
    free(model);
}
