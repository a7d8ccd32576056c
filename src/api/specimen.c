#include "api/specimen.h"

#include "base/arith.h"
#include "hub/local.h"

#include <string.h>
#include <unistd.h>

/* A drive's own cache would flatter a smaller file. */
enum { LARGE_BYTES = 512 * MIB, SAMPLE_BYTES_A_SECOND = 128 * MIB };

static struct catalog_file largest_file(const struct catalog *catalog)
{
    struct catalog_file largest = {0};
    for (size_t i = 0; i < catalog->file_count; i++)
        if (catalog->files[i].size > largest.size)
            largest = catalog->files[i];
    return largest;
}

static struct catalog *find_cached(void)
{
    sl_error ignored;
    struct finds finds = {0};
    struct catalog *found = NULL;
    local_list(&finds, NULL, &ignored);
    for (size_t i = 0; !found && i < finds.count; i++) {
        if (strcmp(finds.items[i].source, "huggingface") != 0)
            continue;
        struct catalog *catalog = catalog_open(finds.items[i].path, &ignored);
        if (catalog && largest_file(catalog).size >= LARGE_BYTES)
            found = catalog;
        else
            catalog_close(catalog);
    }
    local_free(&finds);
    return found;
}

bool specimen_open(struct specimen *specimen, const sl_model *model, double seconds,
                   const sl_observer *observer, sl_error *error)
{
    bool own = model && !model->catalog->headers_only && model->catalog->file_count;
    *specimen = (struct specimen){.catalog = own ? NULL : find_cached()};
    if (own || specimen->catalog) {
        specimen->file = largest_file(own ? model->catalog : specimen->catalog);
        return true;
    }
    struct sample_file *sample = &specimen->sample;
    if (!sample_file_create(sample, (uint64_t)MIN(seconds * SAMPLE_BYTES_A_SECOND, LARGE_BYTES), observer,
                            error))
        return false;
    specimen->file = (struct catalog_file){sample->path, sample->fd, sample->size};
    return true;
}

void specimen_close(struct specimen *specimen)
{
    catalog_close(specimen->catalog);
    if (specimen->sample.size)
        close(specimen->sample.fd);
}
