/* What the engine has done lately and what it holds, as /engine shows it. The engine's thread writes it and
 * others read it, under the host's lock. */
#pragma once

#include "base/json/write.h"
#include "engine/memory_report.h"

enum { PASSES_KEPT = 96 };

/* One step of the engine, over all the requests in it, or the sum of several. */
struct pass_record {
    uint64_t tokens; /* read from prompts, or else generated */
    uint64_t rounds, drafted, accepted;
    double seconds, draft_seconds, disk_seconds, compute_seconds;
    uint64_t bytes_read, expert_uses, expert_hits;
    sl_work work;
};

struct pass_history {
    struct pass_record latest[PASSES_KEPT];
    size_t count; /* of all time */
};

struct monitor {
    /* The engine's thread alone uses these, and so needs no lock for them. */
    struct pass_record step;
    struct meters before;
    uint64_t prompt_rows_before;
    double surveyed_at;

    struct pass_history prefill, decode;
    struct memory_report memory;
    char *map;
    size_t map_size;
};

bool monitor_init(struct monitor *monitor, const struct engine *engine, sl_error *error);
void monitor_free(struct monitor *monitor);

/* Around a step, and for each reply in it. Only the last needs the lock. */
void monitor_begin_step(struct monitor *monitor, const struct engine *engine);
void monitor_add_round(struct monitor *monitor, const sl_pass *pass);
void monitor_end_step(struct monitor *monitor, const struct engine *engine);

/* As members of an object. The ceilings may be NULL. */
void monitor_write(const struct monitor *monitor, const sl_ceilings *ceilings, struct json_writer *out);
void monitor_write_memory(struct memory_report memory, struct json_writer *out);

/* The most that the first writes. */
uint64_t monitor_text_bytes(const struct monitor *monitor);
