/* What a session's engine has done lately and what it holds, as a server shows it in /engine and /metrics.
 *
 * The thread that steps the session updates the monitor. Others may write it out, under the caller's lock. */
#pragma once

#include "base/json/write.h"
#include "sluice_chat.h"

struct monitor;

/* The session must have started, and must outlive every call but monitor_close. */
struct monitor *monitor_open(const sl_session *session, sl_error *error);
void monitor_close(struct monitor *monitor);

struct engine_counts {
    uint64_t passes, bytes_read;                /* totals, which may span several sessions */
    uint64_t running, kv_bytes, withheld_bytes; /* at the last update */
};

/* Call it after each step. */
void monitor_update(struct monitor *monitor, struct engine_counts *counts);

/* Writes members of an open object, in at most monitor_text_bytes. The ceilings may be NULL. */
void monitor_write(const struct monitor *monitor, const sl_ceilings *ceilings, struct json_writer *out);
uint64_t monitor_text_bytes(const struct monitor *monitor);
