/* The figures of one generation, for people and for programs. Wherever ceilings are NULL, the verdict is left
 * out. */
#pragma once

#include "base/json/write.h"

struct metrics {
    uint64_t seed;
    double load_seconds; /* opening the model and the engine */
    sl_result result;
    sl_token *tokens; /* what the result points to */
};

/* Copies a result, so that it outlives its engine. */
bool metrics_keep(struct metrics *metrics, const sl_result *result, sl_error *error);
void metrics_free(struct metrics *metrics);

/* The options with which to measure the ceilings that a run was under. */
sl_engine_options metrics_options(const sl_result *result, const sl_engine_options *given);

/* The prefill or the decoding. */
struct stage {
    const char *name;
    size_t tokens;
    double seconds;
    uint64_t bytes_read;
    sl_work work;
    const char *limit; /* the one that binds, or NULL */
    double share;
};

struct stage metrics_stage(const sl_result *result, const sl_ceilings *ceilings, sl_stage which);

/* Decoded tokens over passes; NaN if there were none. */
double metrics_tokens_per_pass(const sl_result *result);

/* `sampling` has the settings that were in force. */
void metrics_print_summary(const struct metrics *metrics, const sl_request *sampling,
                           const sl_ceilings *ceilings, FILE *stream);

/* One object on one line. */
void metrics_print_json(const struct metrics *metrics, const sl_ceilings *ceilings, FILE *stream);

/* The same for one pass. */
void metrics_print_pass(const sl_pass *pass, FILE *stream);

/* The first one's two parts, for an object that is already open. */
void metrics_write_ceilings(struct json_writer *json, const sl_ceilings *ceilings);
void metrics_write_fields(struct json_writer *json, const struct metrics *metrics,
                          const sl_ceilings *ceilings);
