/* A file to try a disk with. */
#pragma once

#include "api/model.h"
#include "base/sample_file.h"

struct specimen {
    struct catalog_file file;
    struct catalog *catalog;   /* that it is a file of, if that was opened for it */
    struct sample_file sample; /* of size zero, unless it is that */
};

/* The model's largest file. If the model is NULL or on the hub, it stands for where downloads go: a large
 * file of the Hugging Face cache, or else a temporary one with enough for `seconds`. Close it only on
 * success. */
bool specimen_open(struct specimen *specimen, const sl_model *model, double seconds,
                   const sl_observer *observer, sl_error *error);
void specimen_close(struct specimen *specimen);
