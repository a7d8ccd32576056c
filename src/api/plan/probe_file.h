/* The file that a probe times the disk with: a model's, or a temporary one of random bytes. */
#pragma once

#include "base/os/disk.h"
#include "format/catalog.h"

struct probe_file {
    struct catalog_file file;
    struct catalog *catalog; /* if it was opened only for that file */
    bool is_temporary;
    char alias[DISK_ALIAS_BYTES]; /* the path of a temporary file */
};

/* Takes the model's largest file. For a model that is NULL or still on the hub it takes, if `search_cache`, a
 * large file of the Hugging Face cache, and else writes a temporary one under TMPDIR or /var/tmp. */
bool probe_file_open(struct probe_file *file, const struct catalog *model, bool search_cache, double seconds,
                     const sl_observer *observer, sl_error *error);
void probe_file_close(struct probe_file *file);
