/* What the headers of the hub's answer say, gathered over its redirects.
 *
 * The hub describes a file in X-Linked-* headers and redirects to storage, whose own ETag is something else.
 * A mirror may answer directly, and then the plain headers count. */
#pragma once

#include "sluice.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

#define SIZE_UNKNOWN UINT64_MAX

struct reply {
    long status;
    char commit[SHA1_DIGITS + 1]; /* these two are lower-case hexadecimal or empty, so safe in paths */
    char hash[SHA256_DIGITS + 1]; /* SHA-256 of a file in LFS, git's SHA-1 of any other */
    uint64_t size;
    uint64_t range_start;
    unsigned wait_seconds; /* that a refusal asks for */
    bool linked_hash, linked_size;
    bool gated;
};

/* Takes one header line, or the status line that starts the next response. */
void reply_read_line(struct reply *reply, const char *line, size_t length);

/* Whether the text is exactly `digits` lower-case hexadecimal digits. */
bool reply_is_hash(const char *text, size_t digits);
