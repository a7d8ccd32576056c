#include "pack/job.h"

#include "base/file.h"
#include "base/shards.h"

#include <stdlib.h>
#include <sys/stat.h>

/* With `replace`, an existing GGUF file passes. No other file does, so none of the checkpoint's can be
 * overwritten. */
static bool check_destination(const char *path, bool replace, sl_error *error)
{
    /* Under another name, a new file in the checkpoint's folder could pass for part of it. */
    if (!path_ends_with(path, ".gguf") || shards_parse(path).count > 1)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "%s is no name for a whole GGUF file; give one that ends in .gguf, without shard numbers",
                    path);
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    enum format format = FORMAT_SAFETENSORS;
    if (!catalog_sniff(path, &format, error) || format != FORMAT_GGUF)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s exists and is not a GGUF file; choose another path", path);
    return replace ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s exists; choose another path, or replace it with --force", path);
}

static bool name_model_in_error(const struct pack_job *job)
{
    if (job->error->status == SL_ERROR_UNSUPPORTED)
        error_prefix(job->error, "%s", job->catalog->path);
    return false;
}

static bool write_file(struct pack_job *job, const char *path, sl_error *error)
{
    if (!metadata_write(job) || !tensor_plan_make(job) || !gguf_finish(&job->writer))
        return name_model_in_error(job);
    const struct string *header = &job->writer.header;
    uint64_t bytes = header->count + job->writer.data_bytes;
    if (!staged_open(&job->file, path, bytes, error) ||
        !staged_write(&job->file, 0, header->items, header->count, error))
        return false;
    if (!metadata_check(job))
        return name_model_in_error(job);
    if (job->catalog->headers_only)
        return true;
    metadata_notify(job);
    return staged_reserve(&job->file, bytes, error) && convert_tensors(job) &&
           staged_commit(&job->file, job->options->replace, error);
}

bool pack(const struct catalog *catalog, const struct tokenizer *tokenizer, const char *path,
          const sl_pack_options *options, sl_error *error)
{
    if (catalog->format == FORMAT_GGUF)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is GGUF already; name a checkpoint in safetensors",
                    catalog->path);
    struct pack_job job = {catalog, tokenizer, options, recipe_find(options->quantize, error),
                           .error = error};
    if (job.recipe && check_destination(path, options->replace, error))
        job.layout = layout_create(catalog, error);
    bool ok =
        job.layout && chat_source_load(catalog, tokenizer, &job.chat, error) && write_file(&job, path, error);
    staged_close(&job.file);
    free(job.writer.header.items);
    free(job.tensors.items);
    chat_source_free(&job.chat);
    layout_free(job.layout);
    return ok;
}
