/* The metrics of one generation, as text and as JSON. The ceilings are the machine's measured limits. Any
 * call takes NULL for them, and then does not say which limit binds. */
#pragma once

#include "base/json/write.h"

struct metrics {
    uint64_t seed;
    double load_seconds; /* opening the model and the engine */
    sl_result result;
    sl_token *tokens; /* what the result points to */
};

/* Copies a result, so that it outlives its engine. The caller frees metrics->tokens. */
bool metrics_copy_result(struct metrics *metrics, const sl_result *result, sl_error *error);

/* The options with which to measure the ceilings that a run was under. */
sl_engine_options metrics_options(const sl_result *result, const sl_engine_options *given);

/* The metrics of the prefill, or of decoding. */
struct stage_metrics {
    const char *name;
    size_t tokens;
    double seconds;
    uint64_t bytes_read;
    sl_work work;
    const char *limit; /* the limit that binds, or NULL */
    double share;      /* how much of that limit was reached */
};

struct stage_metrics metrics_stage(const sl_result *result, const sl_ceilings *ceilings, sl_stage which);

/* Decoded tokens over passes; NaN if there were none. */
double metrics_tokens_per_pass(const sl_result *result);

/* `sampling` has the settings that were in force. */
void metrics_print_summary(const struct metrics *metrics, const sl_request *sampling,
                           const sl_ceilings *ceilings, FILE *stream);

/* Each prints one JSON object on one line. */
void metrics_print_json(const struct metrics *metrics, const sl_ceilings *ceilings, FILE *stream);
void metrics_print_pass(const sl_pass *pass, FILE *stream);

/* The two parts of metrics_print_json, for an object that is already open. */
void metrics_write_ceilings(struct json_writer *json, const sl_ceilings *ceilings);
void metrics_write_fields(struct json_writer *json, const struct metrics *metrics,
                          const sl_ceilings *ceilings);
