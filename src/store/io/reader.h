/* The disk as a source. It reads straight into host memory with io_uring, or else with threads; and past the
 * page cache, or else through it, dropping each page at once. What works is found by trying it. */
#pragma once

#include "format/catalog.h"
#include "store/io/source.h"

struct reader_options {
    const char *method; /* one of sl_engine_options' `io` names, or NULL for the best that works */
    uint64_t rate;      /* bytes a second at most, or 0 */
    const sl_observer *observer;
    bool own_files; /* the caller writes to them; any other file that changes fails its reads */
};

/* The most that a reader holds, with its stacks and the page cache that buffered reads pass through. */
enum { READER_BYTES = 6 * MIB };

/* The files must outlive the reader. */
struct source *reader_open(const struct catalog_file *files, size_t count, struct reader_options options,
                           sl_error *error);
