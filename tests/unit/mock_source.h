/* A source whose transfers end late, in a random order, and fail on request. Bytes are garbage until their
 * transfer has ended, so using one early, or reusing its memory early, shows. */
#pragma once

#include "store/io/source.h"

struct mock_source {
    struct source source;
    const uint8_t *file;
    uint64_t file_size, seed;
    uint64_t started, failing; /* the transfer with this number, counted from one, fails */
    struct {
        struct file_range range;
        uint8_t *to;
        struct io_completion *completion;
        bool fails;
    } transfers[512];
};

void mock_source_init(struct mock_source *mock, const void *file, uint64_t size);
