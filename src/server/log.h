/* The server's log. It passes lines to the program's observer one call at a time, from any thread, and keeps
 * the latest warnings for /health. */
#pragma once

#include "base/json/write.h"

#include <pthread.h>

enum { WARNING_LIMIT = 8 };

struct server_log {
    pthread_mutex_t lock;
    sl_observer observer;
    char warnings[WARNING_LIMIT][sizeof(sl_error)]; /* the latest */
    size_t warning_count;
};

__attribute__((format(printf, 2, 3))) void log_note(struct server_log *log, const char *format, ...);

/* Logs a line, and keeps it until log_clear. Any client may read the kept copy, so paths are cut out of it.
 */
void log_warn(struct server_log *log, const char *line);
void log_clear(struct server_log *log);

bool log_progress(struct server_log *log, const sl_progress *progress);

/* Writes the kept warnings as items of an array. */
void log_write_warnings(struct server_log *log, struct json_writer *out);
