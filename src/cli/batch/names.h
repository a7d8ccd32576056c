/* What a job's results are called. A later run finds them by these names, so the rules must not change. */
#pragma once

#include "cli/batch/jobs.h"

enum { NAME_BYTES = 200 }; /* with two marks and a suffix, it is still a file's name */

/* After its custom_id, which may be NULL or empty, or else after its file and line. */
bool job_name(struct job *job, const char *id, sl_error *error);

/* Drops the jobs that are there twice, gives the rest names of their own, and orders them by path and line.
 */
bool jobs_settle_names(struct jobs *jobs, sl_error *error);

/* Adds a mark of `origin` and the job's line to a name that another has too. */
bool job_mark_name(struct job *job, const char *origin, sl_error *error);
