/* The disk as a source. It reads straight into host memory with io_uring, or else with pread on a few
 * threads. It uses direct I/O, or else buffered reads that drop their pages at once. Opening a reader tries
 * which of these work. */
#pragma once

#include "format/catalog.h"
#include "store/io/source.h"

struct reader_options {
    const char *method; /* one of sl_engine_options' `io` names, or NULL for the best that works */
    uint64_t rate;      /* bytes a second at most, or 0 */
    const sl_observer *observer;
    bool own_files; /* the caller writes to the files; otherwise a change to one fails its reads */
    /* If set, this is called for a range that starts past its file's end, and makes the bytes at once. It may
     * use the reader. */
    void (*generate)(void *context, struct file_range range, buffer *to, struct io_completion *completion);
    void *context;
};

/* The most that a reader holds, with its stacks and the page cache that buffered reads pass through. */
enum { READER_BYTES = 6 * MIB };

/* The files must outlive the reader. */
struct source *reader_open(const struct catalog_file *files, size_t count, struct reader_options options,
                           sl_error *error);
