/* Output files, as stdio streams. A regular file appears whole or not at all, by way of base/staged.h. A
 * device, a pipe or a standard stream is written in place, as the bytes come. */
#pragma once

#include "base/staged.h"

#include <stdio.h>

/* A zeroed struct is closed. */
struct output {
    const char *path;
    FILE *stream;
    char *target; /* the file to replace, with links resolved; NULL when writing in place */
    struct staged staged;
    size_t cached; /* bytes written since the page cache was last emptied */
    int cause;     /* the errno of a failure */
};

/* Refuses a path that is the prompt's file or a file of a model. A NULL path passes. */
bool output_check(const char *path, const char *model, const char *prompt_file, sl_error *error);

/* A NULL path leaves `out` closed. Call output_close even after a failure. */
bool output_open(struct output *out, const char *path, sl_error *error);

/* For bulk data: little of it stays in the page cache, which counts against the budget. */
bool output_write(struct output *output, const void *bytes, size_t length, sl_error *error);

/* Syncs what was written to the disk. A full disk shows here at the latest. */
bool output_flush(struct output *output, sl_error *error);

/* Puts the file in place. Does nothing to a closed output. */
bool output_commit(struct output *output, sl_error *error);

/* Discards the file unless it was committed. */
void output_close(struct output *output);

/* Creates a folder and its parents, unless it exists, and checks that it is writable. */
bool output_make_folder(const char *path, unsigned mode, sl_error *error);
