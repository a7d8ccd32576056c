/* An engine owns the budget and all that is paid from it, and runs requests. */
#pragma once

#include "engine/budget.h"
#include "engine/sampler.h"
#include "model/model.h"
#include "text/tokenizer.h"

struct engine {
    const struct tokenizer *tokenizer;
    const sl_observer *observer;
    struct budget budget;
    const char *kernels;
    struct ledger ledger;
    struct device *device;
    struct source *disk;
    struct reader_options reading; /* what came to work for the weights, to try on the spill file */
    struct model *model;
    struct sampling defaults;
    struct candidate *candidates;
    float *penalized;

    struct speculator *speculator;
    uint64_t drafter_bytes_read;
    uint64_t lessons_key;
    double unsaved_seconds; /* of decoding since the lessons were last kept */
};

/* The budget's models, the tokenizer and the options' observer must outlive the engine. */
struct engine *engine_open(const struct budget *budget, const struct tokenizer *tokenizer,
                           const sl_engine_options *options, sl_error *error);
void engine_close(struct engine *engine);

/* Takes the memory and starts the threads, unless that is done. It waits for the first request, so that a
 * budget which is too small is refused with a figure that suits the request. */
bool engine_start(struct engine *engine, const sl_plan *plan, sl_error *error);

/* Notes some time spent decoding, and writes the lessons to disk if that makes them worth it. */
void engine_keep_lessons(struct engine *engine, double seconds);

struct generation {
    const sl_request *request;
    struct tokens prompt, tokens;
    sl_token terminator; /* ends the reply, besides those that the tokenizer knows; or NO_TOKEN */
    bool fresh_text;     /* the reply starts a text of its own and does not continue the prompt's */
    sl_result result;
};

/* Fills in `tokens` and `result`. */
bool engine_generate(struct engine *engine, struct generation *generation, sl_error *error);
