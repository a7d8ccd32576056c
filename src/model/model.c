#include "model/model.h"

#include "backend/cpu/kernels.h"
#include "base/file.h"
#include "model/blocks/engram/engram.h"
#include "model/rope.h"
#include "model/tensors.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

uint64_t model_heap_bytes(const struct model_layout *layout)
{
    return sizeof *layout +
           layout->config.layer_count * (sizeof *layout->layers + sizeof *layout->config.layers) +
           layout->vectors.capacity * sizeof *layout->vectors.items +
           layout->integers.capacity * sizeof *layout->integers.items +
           layout->integer_count * sizeof(uint32_t) +
           layout->ngram_shards.capacity * sizeof(struct tensor *) + store_heap_bytes(&layout->weight_index);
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

enum { INTEGER_PIECE = 1024 };

/* Negative integers become huge ones, which then fail the check of their range. */
static bool read_integers(const struct catalog *catalog, const struct integer_source *source, uint32_t first,
                          uint32_t count, uint64_t *values, sl_error *error)
{
    const struct tensor *tensor = source->tensor;
    if (!tensor) {
        for (uint32_t i = 0; i < count; i++) {
            json_object *item = json_object_array_get_idx(source->list, source->first + first + i);
            values[i] =
                json_object_is_type(item, json_type_int) ? (uint64_t)json_object_get_int64(item) : UINT64_MAX;
        }
        return true;
    }
    const struct catalog_file *file = &catalog->files[tensor->file];
    uint64_t size = tensor->bytes / source->integers.length;
    int32_t narrow[INTEGER_PIECE];
    if (!file_read_at(file->fd, file->path, tensor->offset + first * size,
                      size == sizeof *narrow ? (void *)narrow : values, count * size, error))
        return false;
    for (uint32_t i = 0; size == sizeof *narrow && i < count; i++)
        values[i] = (uint64_t)(int64_t)narrow[i];
    return true;
}

static bool load_integers(struct model *model, const struct integer_source *source, sl_error *error)
{
    const struct catalog *catalog = model->layout->catalog;
    uint32_t *words = model->integers + source->integers.offset;
    for (uint32_t first = 0; first < source->integers.length; first += INTEGER_PIECE) {
        uint64_t values[INTEGER_PIECE];
        uint32_t count = MIN(source->integers.length - first, INTEGER_PIECE);
        if (!read_integers(catalog, source, first, count, values, error))
            return false;
        for (uint32_t i = 0; i < count; i++) {
            if (values[i] < source->least || values[i] >= source->limit)
                return FAIL(error, SL_ERROR_FORMAT,
                            "%s: item %u of %s is out of range; download the model again", catalog->path,
                            first + i, source->name);
            for (uint32_t word = 0; word < integer_words(source); word++)
                *words++ = (uint32_t)(values[i] >> 32 * word);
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
        rope_frequencies(layout->ropes[rope].rope, layout->short_rope, model->frequencies[rope]);
        for (uint32_t i = 0; i < divided && !layout->ropes[rope].rope->undivided; i++)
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
    model->integers = allocate(layout->integer_count, sizeof *model->integers, error);
    if (!model->integers)
        return false;
    for (size_t i = 0; i < layout->integers.count; i++)
        if (!load_integers(model, &layout->integers.items[i], error))
            return false;
    if (engram_load(model, error) && load_ropes(model, error))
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

uint64_t model_sharing_bytes(const struct model_layout *layout)
{
    return layout->config.moe.biases ? ledger_cost(layout->vector_bytes) : 0;
}

bool model_share_experts(struct model *model, struct device *cpu, unsigned threads, double forced_share,
                         sl_error *error)
{
    model->cpu = cpu;
    offload_init(store_offload(model->store), store_experts(model->store), cpu, threads, forced_share);
    if (!model_sharing_bytes(model->layout))
        return true;
    model->host_vectors = ledger_map(model->ledger, model->layout->vector_bytes, error);
    if (!model->host_vectors)
        return false;
    model->device->read(model->device, model->host_vectors, model->vectors, model->layout->vector_bytes);
    return model->device->check(model->device, error);
}

/* The files' inodes and times reveal any edit. On a read-only image those are the same for every model, so a
 * sample of the weights is hashed too. */
bool model_fingerprint(const struct model *model, const char *kernels, uint64_t *key, sl_error *error)
{
    const struct model_layout *layout = model->layout;
    const struct aux_layers *aux_layers = &layout->aux_layers;
    const uint32_t arithmetic[] = {ARITHMETIC_REVISION, layout->kv.bits, layout->short_rope,
                                   aux_layers->unnormed, aux_layers->streams};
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
    if (model->host_scratch_on_device) {
        device_finish(model->device);
        model->device->copies->unpin(model->device->copies, model->host_scratch.base);
        model->host_scratch_on_device = NULL;
    }
    model->device->release(model->device, model->device_scratch.base, model->device_scratch.size);
    ledger_unmap(model->ledger, model->host_scratch.base, model->host_scratch.size);
    model->device_scratch = model->host_scratch = (struct scratch){0};
}

/* A GPU reports its routing there. */
static bool pin_host_scratch(struct model *model, sl_error *error)
{
    struct copy_queue *copies = model->device->copies;
    if (!copies || !model->layout->weight_index.experts.count)
        return true;
    model->host_scratch_on_device = copies->pin(copies, model->host_scratch.base, model->host_scratch.size);
    if (model->host_scratch_on_device)
        return true;
    model_drop_scratch(model);
    return model->device->check(model->device, error) &&
           FAIL(error, SL_ERROR_MEMORY, "the system will not pin memory for the GPU; use --device cpu");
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
    return model->host_scratch.base && pin_host_scratch(model, error);
}

void model_close(struct model *model)
{
    if (!model)
        return;
    spill_close(model->kv.spill);
    store_close(model->store);
    model_drop_scratch(model);
    model->device->release(model->device, model->vectors, model->layout->vector_bytes);
    ledger_unmap(model->ledger, model->host_vectors, model->layout->vector_bytes);
    ledger_credit(model->ledger, model_heap_bytes(model->layout));
    free(model->integers);
    free(model);
}
