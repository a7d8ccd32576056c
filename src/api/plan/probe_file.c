#include "api/plan/probe_file.h"

#include "base/arith.h"
#include "base/temporary.h"
#include "hub/local.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SAMPLE_REMEDY "name a model, or set TMPDIR to a folder on the disk to measure"

/* A drive's own cache would flatter a smaller file. */
enum { LARGE_FILE_BYTES = 512 * MIB, SAMPLE_BYTES_A_SECOND = 192 * MIB };
enum { BLOCK_BYTES = 64 * KIB, FLUSH_BYTES = 4 * MIB };

static bool fail_sample(const char *folder, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot write a temporary file in %s: %s; " SAMPLE_REMEDY, folder,
                strerror(errno));
}

/* The bytes are random, so that neither a file system nor a drive can compress them. */
static bool append_noise(struct catalog_file *file, uint64_t *state)
{
    uint64_t block[BLOCK_BYTES / sizeof(uint64_t)];
    for (uint64_t end = file->size + FLUSH_BYTES; file->size < end;) {
        for (size_t i = 0; i < COUNT_OF(block); i++) {
            *state = *state * 6364136223846793005U + 1442695040888963407U;
            block[i] = *state ^ *state >> 32;
        }
        ssize_t written = write(file->fd, block, sizeof block);
        if (written < 0 && errno != EINTR)
            return false;
        file->size += (uint64_t)MAX(written, 0);
    }
    if (!disk_sync(file->fd))
        return false;
    disk_drop_pages(file->fd, 0, 0);
    return true;
}

static bool fill_sample(struct catalog_file *file, const char *folder, uint64_t bytes,
                        const sl_observer *observer, sl_error *error)
{
    if (disk_file_system(file->fd).in_memory)
        return FAIL(error, SL_ERROR_IO, "%s is in memory and not on a disk; " SAMPLE_REMEDY, folder);
    uint64_t state = 1;
    do {
        if (!observer_progress(observer, (sl_progress){.stage = SL_STAGE_MEASURE}, error))
            return false;
        if (!append_noise(file, &state))
            return fail_sample(folder, error);
    } while (file->size < bytes);
    return true;
}

static bool create_sample(struct probe_file *file, uint64_t bytes, const sl_observer *observer,
                          sl_error *error)
{
    const char *folder = getenv("TMPDIR");
    if (!folder || !*folder)
        folder = "/var/tmp";
    struct catalog_file sample = {file->alias, .fd = temporary_open(folder)};
    if (sample.fd < 0)
        return fail_sample(folder, error);
    if (!fill_sample(&sample, folder, bytes, observer, error)) {
        close(sample.fd);
        return false;
    }
    disk_alias(sample.fd, file->alias);
    file->file = sample;
    file->is_temporary = true;
    return true;
}

static struct catalog_file largest_file(const struct catalog *catalog)
{
    struct catalog_file largest = {0};
    for (size_t i = 0; i < catalog->file_count; i++)
        if (catalog->files[i].size > largest.size)
            largest = catalog->files[i];
    return largest;
}

static struct catalog *find_large_cached_model(void)
{
    sl_error ignored;
    struct local_models models = {0};
    struct catalog *found = NULL;
    local_list(&models, NULL, &ignored);
    for (size_t i = 0; !found && i < models.count; i++) {
        if (strcmp(models.items[i].source, "huggingface") != 0)
            continue;
        struct catalog *catalog = catalog_open(models.items[i].path, &ignored);
        if (catalog && largest_file(catalog).size >= LARGE_FILE_BYTES)
            found = catalog;
        else
            catalog_close(catalog);
    }
    local_free(&models);
    return found;
}

bool probe_file_open(struct probe_file *file, const struct catalog *model, bool search_cache, double seconds,
                     const sl_observer *observer, sl_error *error)
{
    *file = (struct probe_file){0};
    if (!model || model->headers_only || !model->file_count)
        model = file->catalog = search_cache ? find_large_cached_model() : NULL;
    if (model) {
        file->file = largest_file(model);
        return true;
    }
    return create_sample(file, (uint64_t)MIN(seconds * SAMPLE_BYTES_A_SECOND, LARGE_FILE_BYTES), observer,
                         error);
}

void probe_file_close(struct probe_file *file)
{
    catalog_close(file->catalog);
    if (file->is_temporary)
        close(file->file.fd);
}
