/* Where the server's threads report: the program's observer, one call at a time, and the warnings of /health.
 */
#pragma once

#include "base/json/write.h"

#include <pthread.h>

enum { WARNING_LIMIT = 8 };

struct journal {
    pthread_mutex_t lock;
    sl_observer observer;
    char warnings[WARNING_LIMIT][sizeof(sl_error)]; /* the latest */
    size_t warning_count;
};

__attribute__((format(printf, 2, 3))) void journal_note(struct journal *journal, const char *format, ...);

/* Notes a line, and keeps it until journal_clear. Anyone may read what is kept, so that has no paths. */
void journal_warn(struct journal *journal, const char *line);
void journal_clear(struct journal *journal);

bool journal_progress(struct journal *journal, const sl_progress *progress);

/* As items of an array. */
void journal_write_warnings(struct journal *journal, struct json_writer *out);
