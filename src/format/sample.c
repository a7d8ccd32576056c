#include "format/sample.h"

#include "base/arith.h"
#include "base/file.h"

#include <string.h>
#include <xxhash.h>

enum { SAMPLES = 128, SAMPLE_BYTES = 512 };

/* The choice is random, since a fine-tune may change one matrix of each layer and a stride could miss them
 * all. */
static bool is_sampled(uint64_t hash, size_t tensors)
{
    return hash % tensors < SAMPLES;
}

bool catalog_sample(const struct catalog *catalog, uint64_t *hash, sl_error *error)
{
    *hash = 0;
    for (size_t i = 0; i < catalog->tensor_count; i++) {
        const struct tensor *tensor = &catalog->tensors[i];
        const struct catalog_file *file = &catalog->files[tensor->file];
        *hash = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), *hash + tensor->bytes);
        *hash = XXH3_64bits_withSeed(tensor->type_name, strlen(tensor->type_name), *hash);
        if (!is_sampled(*hash, catalog->tensor_count))
            continue;
        char sample[SAMPLE_BYTES];
        size_t length = MIN(tensor->bytes / 2, sizeof sample);
        if (!file_read_at(file->fd, file->path, tensor->offset + tensor->bytes / 2, sample, length, error))
            return false;
        *hash = XXH3_64bits_withSeed(sample, length, *hash);
    }
    return true;
}
