/* A batch's folder of results. NAME.meta.json, the record, is written last and says what made NAME.out.txt.
 * So the pair is all that a later run needs to know: there is no journal, and no lock between shards. */
#pragma once

#include "cli/batch/jobs.h"
#include "cli/models.h"
#include "cli/term/metrics.h"
#include "sluice_chat.h"

/* A zeroed struct is closed. */
struct records {
    const struct arguments *arguments;
    struct json_object *settings; /* everything that can change a result */
    size_t unhashed;              /* finished jobs whose records are too old to have weights_hash */
    bool unwritable;              /* a write failed in a way that all would, as on a full disk */
};

/* The prompt may be NULL. The device is "cpu" or "cuda". */
bool records_open(struct records *records, const struct arguments *arguments, const char *prompt,
                  const struct models *models, const char *device, sl_error *error);
void records_close(struct records *records);

/* Finds out whether a job is finished. The job is renamed if its name has the results of another input.
 * Without --force, it fails if the results came from other settings. */
bool records_find(struct records *records, struct batch_job *job, bool *finished, sl_error *error);

bool records_save(struct records *records, const struct batch_job *job, const sl_reply *reply,
                  double load_seconds, const sl_ceilings *ceilings, sl_error *error);
