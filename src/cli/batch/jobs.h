/* The jobs of a batch: one for each file, or for each line of a file of requests. Each has a unique name.
 * Names and order depend only on the operands, so every run and every shard agrees on them. */
#pragma once

#include "cli/input.h"

#define OUT_SUFFIX ".out.txt"
#define META_SUFFIX ".meta.json"

struct batch_job {
    char *name;          /* NULL once the job is dropped */
    const char *path;    /* as given */
    const char *source;  /* with links resolved */
    size_t line;         /* from 1; 0 for a whole file */
    const char *request; /* the text of that line */
    char *id;            /* the line's custom_id, as JSON */
    size_t bytes;        /* the size of the file or the line */
    uint64_t hash;       /* of the text */
    uint32_t seed_salt;  /* a hash of the custom_id, mixed into the seed; 0 for a whole file */
    char *problem;       /* why the job cannot run, or NULL */
};

/* A zeroed list is empty. */
struct batch_jobs {
    struct batch_job *items;
    size_t count, capacity;
    struct job_texts ARRAY_OF(char *) texts; /* the paths and request files that the jobs point into */
    uint64_t bytes;                          /* about how much memory the list holds */
};

/* Reads every file, within `room` bytes, and keeps the jobs of the command line's shard. */
bool jobs_find(struct batch_jobs *jobs, const struct arguments *arguments, uint64_t room,
               struct console *console, sl_error *error);
void jobs_free(struct batch_jobs *jobs);

/* job_drop marks a job, and jobs_compact removes the marked ones from the list. */
void job_drop(struct batch_job *job);
void jobs_compact(struct batch_jobs *jobs);

/* Appends a hash of `origin` and the job's line number to a name that another job has too. */
bool job_append_hash(struct batch_job *job, const char *origin, sl_error *error);

/* Reads the text of a job that is a whole file, and updates job->hash. */
bool job_read(struct batch_job *job, const char *encoding, struct string *out, sl_error *error);

/* Parses any JSON value. Returns NULL for null, and for text that is NULL or malformed. */
struct json_object *batch_parse_json(const char *json);
