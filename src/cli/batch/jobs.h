/* What a batch has to do: a job for each file, or for each line of a file of requests, with a name of its
 * own. Names and order follow from the operands alone, so every run and every shard agrees on them. */
#pragma once

#include "cli/args/command.h"
#include "cli/input.h"

#define OUT_SUFFIX ".out.txt"
#define META_SUFFIX ".meta.json"

struct job {
    char *name;
    const char *path;    /* as given */
    const char *source;  /* with links resolved */
    size_t line;         /* from 1; 0 for a whole file */
    const char *request; /* that line */
    char *id;            /* its custom_id, as JSON */
    size_t bytes;        /* of the file or the line */
    uint64_t hash;       /* of its text */
    uint32_t salt;       /* of its custom_id, for its seed; 0 for a whole file */
    char *trouble;       /* why it cannot be run, or NULL */
};

/* A zeroed one is empty. */
struct jobs {
    struct job *items;
    size_t count, capacity;
    struct operand {
        char *source;
        struct input requests;
    } * operands;
    size_t operand_count;
    uint64_t bytes; /* about what all this holds */
};

/* Reads every file, within `room` bytes, and keeps the jobs of the command line's shard. */
bool jobs_find(struct jobs *jobs, const struct arguments *arguments, uint64_t room, struct console *console,
               sl_error *error);
void jobs_free(struct jobs *jobs);

/* Drops those without a name, which is how a job is struck off. */
void job_strike(struct job *job);
void jobs_tidy(struct jobs *jobs);

/* Appends a hash of `origin` and the job's line number to a name that another job has too. */
bool job_mark_name(struct job *job, const char *origin, sl_error *error);

/* Reads a whole file's text, and hashes it anew. */
bool job_read(struct job *job, const char *encoding, struct input *out, sl_error *error);

/* The tree of an id, a record or a part of a reply. NULL if it is null or damaged. */
struct json_object *job_parse(const char *json);
