/* Finding the models on this machine, telling how fast one would run, and checking the machine itself. */
#ifndef SLUICE_DISCOVERY_H
#define SLUICE_DISCOVERY_H

#include "sluice.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The models on this machine */

typedef struct sl_listing {
    const char *name;    /* works wherever a model is named */
    const char *source;  /* "folder", "huggingface", "lmstudio", "ollama" or "llama.cpp" */
    const char *path;    /* of its first file or its folder */
    const char *problem; /* why it cannot run, or NULL; the rest is then as far as it is known */
    const char *family;  /* or NULL */
    const char *type;    /* of most of its weights, such as "Q4_K"; or NULL */
    uint64_t bytes, parameters;
    uint32_t experts, active_experts, context_window;
    bool head; /* it only drafts for another model */
} sl_listing;

/* Calls `visit` for each model in SLUICE_MODEL_DIRS, the Hugging Face cache, and the folders of LM Studio,
 * Ollama and llama.cpp. It holds one model's headers at a time, and no tokenizer. A listing lasts until
 * `visit` returns. Names come from the file system, and need not be UTF-8. */
bool sl_models(void (*visit)(void *context, const sl_listing *listing), void *context,
               const sl_observer *observer, sl_error *error);

/* As sl_models, for a program that has a budget of its own to keep. A model whose headers need more than
 * `room` bytes of memory has that as its problem. Zero is no limit. */
bool sl_models_within(uint64_t room, void (*visit)(void *context, const sl_listing *listing), void *context,
                      const sl_observer *observer, sl_error *error);

/* As sl_pull, but it also downloads a model that Sluice cannot run. */
char *sl_pull_unchecked(const char *name, const sl_observer *observer, sl_error *error);

/* As sl_model_open, but of a hub model that the cache lacks it fetches only the headers and the tokenizer.
 * Such a model serves for plans, predictions and text, and cannot run. */
sl_model *sl_model_peek(const char *name, const sl_observer *observer, sl_error *error);

/* The size of its weights' files if they are still on the hub, or else zero. */
uint64_t sl_model_download_bytes(const sl_model *model);

/* Replaces each sampling field that the request leaves to the model with the value that would apply.
 */
bool sl_model_sampling(const sl_model *model, sl_request *request, sl_error *error);

/* Predicting speed */

/* What the kernels, the disk and a GPU's link do on this machine, apart and at once. */
typedef struct sl_speeds sl_speeds;

/* Takes about `seconds`, on the options' threads, kernels and io, and holds up to `memory` bytes meanwhile,
 * or 16 MiB and the threads' own if that is more; with under 256 MiB the CPU's caches may flatter it.
 *
 * The speeds serve for the model and the options' drafter, on the device that would run them. For a NULL
 * model they serve for any model on the CPU, and are also saved if there were 256 MiB and two seconds. The
 * disk is the model's if it is here, and else that of a model in the Hugging Face cache, or of a temporary
 * file.
 *
 * It fails with SL_ERROR_MEMORY if other programs took the cores meanwhile, which takes a quarter of a second
 * to tell. The caller owns the result. */
sl_speeds *sl_speeds_measure(const sl_model *model, const sl_engine_options *options, uint64_t memory,
                             double seconds, sl_error *error);

/* Those that were saved in the last 30 days for these threads and kernels, or SL_ERROR_NOT_FOUND. */
sl_speeds *sl_speeds_recall(const sl_engine_options *options, sl_error *error);

/* Those of a modest machine with the options' threads, for when nothing can be measured. Reads, hit rates and
 * the longest conversation are as right with these as with any. */
sl_speeds *sl_speeds_typical(const sl_engine_options *options, sl_error *error);

typedef struct sl_range {
    double low, high;
} sl_range;

/* What speculation with a drafter would gain over plain decoding, in the same budget. */
typedef struct sl_drafter_gain {
    bool typical; /* the plan has no drafter, so this is for a typical small model of `bytes` */
    bool fits;    /* the budget has room for it */
    bool pays;    /* a good one would gain at least a tenth */
    uint64_t bytes;
    sl_range acceptance;          /* the shares of its guesses that are assumed to be accepted */
    sl_range speedup;             /* at those two rates; 1 where it would not be used */
    uint32_t low_size, high_size; /* the best guesses a pass at those two rates */
} sl_drafter_gain;

/* For one request, without speculation. A speed is NaN if it needs a disk that could not be measured. */
typedef struct sl_prediction {
    double decode_tok_s;  /* with nearly all of the plan's tokens held */
    double prefill_tok_s; /* of a first prompt of that many */
    /* For each decoded token. The two times overlap in part. The bytes are those from the disk. */
    double compute_seconds, read_seconds;
    uint64_t multiply_adds, bytes_read;
    double expert_hit_rate; /* NaN without experts; on a GPU, of the GPU's cache */
    double disk;            /* bytes a second, within the read limit */

    /* The figures above are central estimates. Most models and texts fall within these. */
    sl_range decode_range, prefill_range, bytes_read_range, expert_hit_range;
    bool measured; /* false if the speeds are those of sl_speeds_typical */

    /* The longest conversation that the budget holds, up to the context window, and decoding at its end. */
    uint32_t longest_tokens;
    double longest_decode_tok_s;
    sl_range longest_decode_range;

    sl_drafter_gain drafter;
} sl_prediction;

/* Measures nothing. `plan` is what sl_model_plan gave for these options. The caller owns the result. */
sl_prediction *sl_predict(const sl_model *model, const sl_engine_options *options, const sl_plan *plan,
                          const sl_speeds *speeds, sl_error *error);

/* Will it fit, and how fast? */
typedef struct sl_preview {
    bool fits; /* if not, the plan and the predictions are for the smallest budget */
    uint64_t download_bytes;
    const sl_plan *plan;
    const sl_prediction *prediction;     /* NULL without speeds */
    const sl_prediction *gpu_prediction; /* NULL unless sl_doctor measured a GPU, and the budgets suit it */
} sl_preview;

/* Peeks, plans and predicts in little memory, for a program that has a budget of its own to keep: it holds
 * only the headers, estimates the tokenizer's share, and plans for the CPU with no drafter. `set_aside` is a
 * part of the budget that the model cannot have, and `room` is as for sl_models_within. `speeds` may be NULL.
 * The caller owns the result, which is one block. */
sl_preview *sl_model_preview(const char *name, const sl_engine_options *options, uint32_t tokens,
                             uint64_t set_aside, uint64_t room, const sl_speeds *speeds, sl_error *error);

/* Checking the machine */

typedef struct sl_finding {
    /* "cpu", "memory", "huge_pages", "disk", "space", "direct_io", "io_uring", "cache" or "gpu" */
    const char *topic;
    const char *summary; /* one line */
    const char *advice;  /* what to change, in one line; NULL if all is well */
    double figure;       /* threads, bytes that a run may hold, bytes a second, or free bytes; else NaN */
} sl_finding;

/* Calls `visit` for each topic that this system has, with a finding that lasts until it returns. What is
 * wrong with the machine is a finding and no failure. It measures for about `seconds`, as sl_speeds_measure
 * does for any model, and for as long again on a GPU. The disk is that of `model` unless that is NULL. */
bool sl_doctor(const sl_model *model, const sl_engine_options *options, double seconds,
               void (*visit)(void *context, const sl_finding *finding), void *context, sl_error *error);

#ifdef __cplusplus
}
#endif

#endif
