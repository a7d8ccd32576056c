#include "pack/destination.h"

#include "base/file.h"
#include "base/shards.h"
#include "format/sniff.h"

#include <sys/stat.h>
#include <unistd.h>

static bool is_gguf(const char *path)
{
    sl_error ignored;
    struct catalog_file file = {.path = (char *)path};
    file.fd = file_open(path, &file.size, &ignored);
    if (file.fd < 0)
        return false;
    struct file_head head;
    bool found = sniff_read(&file, &head, &ignored) && sniff_is(&head, FORMAT_GGUF);
    close(file.fd);
    return found;
}

bool destination_check(const char *path, bool replace, sl_error *error)
{
    /* Under another name, a new file in the checkpoint's folder could pass for part of it. */
    if (!path_ends_with(path, ".gguf") || shards_parse(path).count > 1)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "%s is no name for a whole GGUF file; give one that ends in .gguf, without shard numbers",
                    path);
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    if (!is_gguf(path))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s exists and is not a GGUF file; choose another path", path);
    return replace ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s exists; choose another path, or replace it with --force", path);
}
