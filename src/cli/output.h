/* Files that a flag asks for. A regular file appears whole or not at all; a device, a pipe or a standard
 * stream is written as the bytes come. */
#pragma once

#include "sluice.h"

#include <stdio.h>

/* A zeroed one is closed. */
struct output {
    const char *path;
    FILE *stream;
    char *target;    /* the file to replace, with links resolved; NULL when writing in place */
    char *temporary; /* the name that the bytes have just before they become the target */
    bool named;      /* whether they have that name yet */
    size_t cached;   /* bytes written since the page cache was last emptied */
    int cause;       /* the errno of a failure */
};

/* Refuses a path that is the prompt's file or a file of a model. A NULL path passes. */
bool output_check(const char *path, const char *model, const char *prompt_file, sl_error *error);

/* A NULL path leaves `out` closed. Call output_close even after a failure. */
bool output_open(struct output *out, const char *path, sl_error *error);

/* For bulk data: little of it stays in the page cache, which counts against the budget. */
bool output_write(struct output *output, const void *bytes, size_t length, sl_error *error);

/* Sends what was written to the disk, which is where a lack of room shows. */
bool output_flush(struct output *output, sl_error *error);

/* Puts the file in place. Does nothing to a closed one. */
bool output_commit(struct output *output, sl_error *error);

/* Discards whatever was not committed. */
void output_close(struct output *output);

/* Makes a folder to write in, with those above it, unless it is there. */
bool output_make_folder(const char *path, unsigned mode, sl_error *error);

bool output_is_in_folder(const char *path, const char *folder);

/* Whether the path leads to the file that the descriptor has open. */
bool output_is_descriptor(const char *path, int fd);
