/* A batch's folder of results. NAME.meta.json is written last and says what made NAME.out.txt, so the pair is
 * all that a later run needs to know: there is no journal, and no lock between shards. */
#pragma once

#include "cli/batch/jobs.h"
#include "cli/models.h"
#include "cli/term/metrics.h"
#include "sluice_chat.h"

/* A zeroed one is closed. */
struct records {
    const struct arguments *arguments;
    struct json_object *settings; /* all that can change a result */
    size_t unhashed;              /* finished jobs whose records have only a sample of the model's weights */
    bool unwritable; /* a record failed for a cause that the rest would share, such as a full disk */
};

/* The prompt may be NULL. The device is "cpu" or "cuda". */
bool records_open(struct records *records, const struct arguments *arguments, const char *prompt,
                  const struct models *models, const char *device, sl_error *error);
void records_close(struct records *records);

/* Whether a job is finished. If its name is another input's, it gets a new one. Without --force, results of
 * other settings are a failure. */
bool records_find(struct records *records, struct job *job, bool *finished, sl_error *error);

bool records_save(struct records *records, const struct job *job, const sl_reply *reply, double load_seconds,
                  const sl_ceilings *ceilings, sl_error *error);
