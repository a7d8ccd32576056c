/* Sluice runs language models that are larger than memory.
 *
 * There are two nouns. An sl_model is a model's files with their headers, tokenizer and chat template read;
 * it is small and any thread may use it. An sl_engine runs a model within a memory budget; one thread uses it
 * at a time. An sl_server puts both behind HTTP.
 *
 * sluice_chat.h adds conversations and batching, sluice_batch.h the ids and hashes of batch results,
 * sluice_discovery.h the models and the speed of this machine, and sluice_text.h the decoding of text files.
 *
 * A function that can fail returns false or NULL and fills in the sl_error. The library never prints or
 * exits. Text is UTF-8.
 *
 * Start each struct that you fill in from its SL_..._INIT macro, which sets the defaults. The library ignores
 * the first member, `size`: a program must be built with the header of the soname that it runs with. */
#ifndef SLUICE_H
#define SLUICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

const char *sl_version(void);

/* Frees memory that a function below says the caller owns. */
void sl_free(void *memory);

/* Reads a size as people write it: a positive number and a binary unit in any letter case, such as "1.5G". */
bool sl_parse_size(const char *text, uint64_t *bytes);

/* Errors */

typedef enum sl_status {
    SL_OK,
    SL_ERROR_ARGUMENT,    /* the caller's input is wrong */
    SL_ERROR_NOT_FOUND,   /* no such file or repository */
    SL_ERROR_FORMAT,      /* a model file is damaged or is something else */
    SL_ERROR_UNSUPPORTED, /* a valid file that needs something Sluice lacks */
    SL_ERROR_TEMPLATE,    /* the chat template failed or refused the conversation */
    SL_ERROR_BUDGET,      /* the work does not fit the budget */
    SL_ERROR_CONTEXT,     /* the prompt does not fit the context window */
    SL_ERROR_MEMORY,      /* the system refused memory or threads */
    SL_ERROR_IO,
    SL_ERROR_NETWORK,
    SL_ERROR_CANCELLED,
} sl_status;

typedef struct sl_error {
    sl_status status;
    char message[1020]; /* one line for the user: the cause, then the remedy */
} sl_error;

/* Progress and notices */

typedef enum sl_stage {
    SL_STAGE_DOWNLOAD,
    SL_STAGE_VERIFY,
    SL_STAGE_PREFILL,
    SL_STAGE_DECODE,
    SL_STAGE_MEASURE,
    SL_STAGE_PACK
} sl_stage;

typedef struct sl_progress {
    sl_stage stage;
    const char *item;     /* the file's name, or NULL */
    uint64_t done, total; /* bytes of a file, or tokens; a total of 0 is unknown */
} sl_progress;

/* Called on the thread that called the library. Any member may be NULL. */
typedef struct sl_observer {
    size_t size;
    void *context;
    bool (*progress)(void *context, const sl_progress *progress); /* return false to cancel */
    void (*notice)(void *context, const char *line);
} sl_observer;
#define SL_OBSERVER_INIT                                                                                     \
    {                                                                                                        \
        .size = sizeof(sl_observer)                                                                          \
    }

/* Models. A name is a GGUF file (any shard), a checkpoint folder, or org/repo[:QUANT] on the Hugging Face
 * hub, which is downloaded unless the cache has it. An observer may be NULL. */

typedef struct sl_model sl_model;

/* Brings the cached copy of a hub model up to date. The caller owns the returned path. */
char *sl_pull(const char *name, const sl_observer *observer, sl_error *error);

sl_model *sl_model_open(const char *name, const sl_observer *observer, sl_error *error);
void sl_model_close(sl_model *model);

/* Opens a drafter for speculative decoding: a small model, or a head that was trained for one target model. A
 * head cannot run alone. */
sl_model *sl_drafter_open(const char *name, const sl_observer *observer, sl_error *error);

typedef struct sl_family {
    const char *name;         /* model_type in config.json */
    const char *architecture; /* in GGUF, or NULL if it does not load from there */
    bool packs;               /* sl_pack converts it */
} sl_family;

/* Calls `visit` for each family that the library runs. */
void sl_families(void (*visit)(void *context, const sl_family *family), void *context);

/* Zero or NULL chooses the default. */
typedef struct sl_pack_options {
    size_t size;
    const char *quantize; /* the lossy "q8_0" or "q4_k_m"; default: the checkpoint's own type */
    uint32_t threads;     /* default: the cores that the CPU quota allows */
    bool replace;         /* overwrite a GGUF file at the path; other files are never overwritten */
    const sl_observer *observer;
} sl_pack_options;
#define SL_PACK_OPTIONS_INIT                                                                                 \
    {                                                                                                        \
        .size = sizeof(sl_pack_options)                                                                      \
    }

/* Writes a checkpoint as one GGUF file, which appears whole or not at all. The path ends in ".gguf". What
 * GGUF cannot hold is refused with SL_ERROR_UNSUPPORTED. The options may be NULL. */
bool sl_pack(const sl_model *model, const char *path, const sl_pack_options *options, sl_error *error);

/* Text */

typedef int32_t sl_token;

enum {
    SL_TOKENIZE_BOS = 1,     /* start with exactly one beginning-of-text token, if the model has one */
    SL_TOKENIZE_CONTROL = 2, /* let the text spell control tokens, such as <|im_end|> */
};

/* The caller owns *tokens. */
bool sl_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, sl_token **tokens,
                 size_t *count, sl_error *error);

/* Render a Jinja chat template, the model's or the given one, with the variables of a JSON object. The caller
 * owns the result, which is NUL-terminated and *length bytes long. */
char *sl_model_render(const sl_model *model, const char *variables_json, size_t *length, sl_error *error);
char *sl_template_render(const char *source, const char *variables_json, size_t *length, sl_error *error);

/* Engines */

/* An engine is a session (sluice_chat.h) that runs one request at a time and has no prefix cache. Every call
 * that takes a session also takes an engine. */
typedef struct sl_session sl_engine;

#define SL_OFF (-1)

/* Zero or NULL chooses the default. Only context_window, kv_bits, accept_top_k and the device can change a
 * result. */
typedef struct sl_engine_options {
    size_t size;
    uint64_t budget;         /* bytes for the whole process; default: what is free, within cgroup limits */
    uint32_t threads;        /* default: the cores that the CPU quota allows */
    uint32_t context_window; /* tokens; default: the model's own limit */
    uint32_t prefill_chunk;  /* most prompt tokens in one pass; default: by the budget */
    const char *kernels;     /* "reference", "avx2", "avx512" or "neon"; default: the best here */
    const char *io;          /* "uring", "threads", "uring-buffered" or "threads-buffered" */
    uint64_t read_limit;     /* bytes a second from the disk; default: no limit */
    uint32_t kv_bits;        /* 16, the default, or the lossy 8 or 4 */
    uint64_t kv_budget;      /* most bytes of KV cache in memory; older pages go to disk */
    const sl_observer *observer;

    /* Speculative decoding. By default each pass verifies as many drafted tokens as pay, which may be none.
     */
    const char *mode;        /* "auto", "baseline", "lookup", "draft", "dspark", "dflash", "eagle" or "mtp" */
    const sl_model *drafter; /* a head, or a small model with the same tokenizer; must outlive the engine */
    int32_t max_draft; /* pins the drafted tokens a pass, up to 64, or with `tree` their depth; or SL_OFF */
    int32_t tree;      /* pins the drafted tokens a pass, up to 128; SL_OFF allows only chains */
    uint32_t accept_top_k;      /* above 1, lossy: accepts a drafted token from the model's top k */
    bool no_lookup_drafts;      /* no n-gram drafts from the context */
    uint32_t drafter_window;    /* the latest tokens that a head reads; default: 4096 */
    float confidence_threshold; /* a DSpark head stops drafting below this confidence */

    const char *device; /* "cpu", "cuda", or the default "auto", which takes a GPU where that is faster */
    /* Bytes of the GPU's memory, the driver's own included; default: most of what is free. */
    uint64_t gpu_budget;
    /* For benchmarks and tests. Neither changes a result. */
    uint64_t link_limit; /* bytes a second of weights to a GPU; default: no limit */
    int32_t cpu_share; /* pins the percentage of a GPU's missing experts that the CPU runs; SL_OFF for none */
} sl_engine_options;
#define SL_ENGINE_OPTIONS_INIT                                                                               \
    {                                                                                                        \
        .size = sizeof(sl_engine_options)                                                                    \
    }

/* Opens the head that is published for a well-known model, going by the model's name, or sets *drafter to
 * NULL. A mode that names a kind of head downloads it. "auto" takes a head only from the cache, and otherwise
 * tells the observer what it would download. "auto" and "mtp" also find the model's MTP layers in a GGUF file
 * beside it. An engine drops a head from "auto" that does not suit the model or the budget. */
bool sl_drafter_find(const sl_model *model, const sl_engine_options *options, sl_model **drafter,
                     sl_error *error);

typedef struct sl_gpu {
    const char *name;
    uint64_t memory, free_memory;
    uint32_t major, minor; /* compute capability */
    double link;           /* bytes a second from the host's memory */
} sl_gpu;

/* The GPU that an engine would use. Without one, the error says why. The caller owns the result. */
sl_gpu *sl_gpu_probe(sl_error *error);

/* Where the bytes of a budget go while `tokens` tokens are held. On a GPU, the budgets and their parts are of
 * the GPU's memory. */
typedef struct sl_plan {
    const char *family;
    uint32_t layers, experts, active_experts, context_window;
    uint32_t tokens, prefill_chunk;
    uint64_t budget;
    uint64_t smallest_budget; /* the least that runs */
    uint64_t resident_budget; /* the least with which no weight is read twice */
    /* The model's weights: used on every pass, used when routed to, and read a row at a time. */
    uint64_t dense_bytes, expert_bytes, embedding_bytes;
    /* The parts of the budget, which add up to it. */
    uint64_t runtime, text, scratch, state, kept, ring, expert_cache, unused;
    uint64_t streamed_bytes;  /* dense weights read again on every pass */
    uint64_t drafter;         /* one more part; the context of a trained head is in `state` */
    uint32_t draft_size;      /* the most drafted tokens that a pass has room for */
    const char *drafter_mode; /* the mode that names its kind, or NULL for no drafter */
    const char *device;       /* "cpu" or "cuda" */
    /* Beside a GPU, and otherwise zero: the host's budget, and what it holds of the weights that stream. */
    uint64_t host_budget, smallest_host_budget, host_kept, host_expert_cache, host_embeddings;
    double link; /* bytes a second from the host to the GPU */
} sl_plan;

/* Reads no weights, but for a few rows of a trained head's. Zero tokens means a short conversation. The
 * caller owns the plan. */
sl_plan *sl_model_plan(const sl_model *model, const sl_engine_options *options, uint32_t tokens,
                       sl_error *error);

/* The model must outlive the engine. Memory is taken, or the budget refused, at the first request. */
sl_engine *sl_engine_open(const sl_model *model, const sl_engine_options *options, sl_error *error);
void sl_engine_close(sl_engine *engine);

/* Generation */

/* A sampling field left at SL_MODEL_DEFAULT takes the value that the model ships, if any. */
#define SL_MODEL_DEFAULT (-1)
/* SL_MODEL_DEFAULT for presence_penalty and frequency_penalty, where -1 is a valid value. */
#define SL_MODEL_PENALTY (-1000)

/* One decoding pass, as one request saw it. */
typedef struct sl_pass {
    uint32_t rows, tokens;             /* one more than were drafted, and one more than were accepted */
    uint32_t context;                  /* tokens before the pass */
    uint32_t draft_steps;              /* passes of the drafter */
    double seconds, disk_wait_seconds; /* on a GPU, waiting for the link counts too */
    double draft_seconds, draft_step_seconds; /* drafting: in all, and without loading or prefill */
    uint64_t bytes_read;
} sl_pass;

typedef struct sl_request {
    size_t size;
    const char *prompt;
    size_t prompt_length;
    const char *system;  /* or NULL */
    bool raw;            /* no chat template; the prompt may spell control tokens */
    bool no_thinking;    /* ask the template to switch reasoning off */
    uint32_t max_tokens; /* 0: until the model stops or the context is full */
    float temperature;   /* 0: greedy */
    int32_t top_k;       /* 0: off */
    float top_p, min_p;
    float repetition_penalty; /* 1: off; it covers the prompt too */
    /* From -2 to 2, for tokens of the reply. */
    float presence_penalty, frequency_penalty;
    uint64_t seed;           /* 0 is a seed like any other */
    const char *const *stop; /* the answer ends before the first of these */
    size_t stop_count;
    /* Each may be NULL, and returns false to end the generation. Text comes in whole characters, and is the
     * answer without the reasoning. */
    void *context;
    bool (*on_text)(void *context, const char *text, size_t length);
    bool (*on_logits)(void *context, const float *logits, size_t count);
    bool (*on_pass)(void *context, const sl_pass *pass);
    int64_t repetition_window; /* the latest tokens that repetition_penalty covers; 0: all */
} sl_request;
#define SL_REQUEST_INIT                                                                                      \
    {                                                                                                        \
        .size = sizeof(sl_request), .temperature = SL_MODEL_DEFAULT, .top_k = SL_MODEL_DEFAULT,              \
        .top_p = SL_MODEL_DEFAULT, .min_p = SL_MODEL_DEFAULT, .repetition_penalty = SL_MODEL_DEFAULT,        \
        .presence_penalty = SL_MODEL_PENALTY, .frequency_penalty = SL_MODEL_PENALTY,                         \
        .repetition_window = SL_MODEL_DEFAULT                                                                \
    }

typedef enum sl_finish {
    SL_FINISH_END_OF_TEXT,
    SL_FINISH_STOP_STRING,
    SL_FINISH_MAX_TOKENS,
    SL_FINISH_CONTEXT_FULL,
    SL_FINISH_BUDGET_FULL, /* a failure: only sl_session_next gives such a reply */
    SL_FINISH_CANCELLED,
} sl_finish;

/* The work of matmuls and attention. */
typedef struct sl_work {
    uint64_t memory_bytes; /* of weights, keys and values, counted once a pass */
    uint64_t integer_multiply_adds, float_multiply_adds;
    uint64_t link_bytes; /* of weights that were sent to a GPU */
} sl_work;

typedef struct sl_result {
    sl_finish finish;
    const sl_token *prompt_tokens, *tokens; /* `tokens` includes the one that ended the text */
    size_t prompt_count, count;
    double prefill_seconds, decode_seconds; /* up to the first token, and after it */
    uint64_t prefill_bytes_read, decode_bytes_read;
    uint64_t decode_passes;
    uint64_t expert_uses, expert_hits; /* while decoding; a hit needed no read, early or late */
    uint64_t budget, peak_rss;
    uint32_t threads;
    const char *kernels, *io;
    sl_work prefill_work, decode_work;
    uint64_t drafted;      /* tokens that passes verified */
    double draft_seconds;  /* part of decode_seconds */
    double plain_seconds;  /* what decoding would have taken without speculation: the cost model's estimate */
    uint32_t accept_top_k; /* above 1, the text is not the model's own */
    size_t cached_tokens;  /* prompt tokens that came from the prefix cache */
    uint64_t gpu_budget;   /* zero on the CPU */
    uint64_t prefill_cpu_experts, decode_cpu_experts; /* uses of experts that the CPU ran beside a GPU */
} sl_result;

/* The result is valid until the next call on the engine. After a failure the engine is still usable. A reply
 * that the budget cut short is a failure. One that a callback ended is not. */
const sl_result *sl_generate(sl_engine *engine, const sl_request *request, sl_error *error);

/* The machine's limits. A pass cannot be faster than the slowest of its reads, its memory traffic and its
 * arithmetic. */

typedef struct sl_ceilings {
    double disk, memory; /* bytes a second */
    /* Per second: the best that the kernels reach on data in the CPU's caches, and not the theoretical peak.
     */
    double integer_multiply_adds, float_multiply_adds;
    uint64_t memory_span; /* bytes that `memory` was measured over; the caches flatter a short span */
    uint64_t budget;
    uint32_t threads;
    const char *kernels, *io;
    double link; /* bytes a second to a GPU, or zero; with a GPU, memory and arithmetic are the GPU's */
} sl_ceilings;

/* Takes about `seconds`, and honours the options' budget, threads, kernels, io, read_limit, device and
 * gpu_budget. The budget leaves no room for an engine: close it first. It reads the model's largest file or,
 * for a NULL model, a temporary one that it first writes under TMPDIR or /var/tmp. The caller owns the
 * result. */
sl_ceilings *sl_measure(const sl_model *model, const sl_engine_options *options, double seconds,
                        sl_error *error);

typedef enum sl_limit {
    SL_LIMIT_NONE,
    SL_LIMIT_DISK,
    SL_LIMIT_MEMORY,
    SL_LIMIT_ARITHMETIC,
    SL_LIMIT_LINK
} sl_limit;

/* The time that SL_STAGE_PREFILL or SL_STAGE_DECODE would take at one limit, over the time that it took: 1 at
 * the limit, and NaN for a stage that did nothing. */
double sl_share(const sl_ceilings *ceilings, const sl_result *result, sl_stage stage, sl_limit limit);

/* The limit that binds, which is the one with the largest share; SL_LIMIT_NONE if the stage did nothing. */
sl_limit sl_verdict(const sl_ceilings *ceilings, const sl_result *result, sl_stage stage, double *share);

/* The HTTP server. Any thread may use it. It calls the observer from its own threads, one call at a time. */

typedef struct sl_server sl_server;

/* Zero or NULL chooses the default, except for the port and max_queue. Strings must outlive the server. */
typedef struct sl_server_options {
    size_t size;
    const char *host; /* default: 127.0.0.1 */
    uint32_t port;    /* 0: any that is free */
    const char *api_key;
    bool allow_no_key; /* beyond loopback */
    const char *const *allowed_hosts, *const *allowed_origins;
    size_t allowed_host_count, allowed_origin_count;
    float heartbeat_seconds;
    uint32_t idle_seconds;

    const char *model_name;
    uint32_t max_batch, max_queue;
    bool no_thinking;
    const char *reasoning_effort;

    bool no_prefix_cache, no_disk_cache;
    const char *cache_dir;
    uint64_t cache_size;
    uint64_t keep_free;      /* caches shrink while the system has less memory than this */
    const char *admin_token; /* opens the routes under /admin, as the API key does */
} sl_server_options;
#define SL_SERVER_OPTIONS_INIT                                                                               \
    {                                                                                                        \
        .size = sizeof(sl_server_options), .port = 8080, .max_queue = 32                                     \
    }

/* Starts listening at once, with no model. `engine` applies to every model loaded later, except for its
 * drafter. */
sl_server *sl_server_start(const sl_server_options *options, const sl_engine_options *engine,
                           sl_error *error);
const char *sl_server_url(const sl_server *server);

/* Loads a model by name, in place of the server's present one. `drafter` may be NULL. */
bool sl_server_load(sl_server *server, const char *model, const char *drafter, sl_error *error);

/* Refuses new requests, and waits up to `seconds`. Returns whether all earlier ones are answered. */
bool sl_server_drain(sl_server *server, double seconds);

/* Cancels whatever is left. */
void sl_server_close(sl_server *server);

#ifdef __cplusplus
}
#endif

#endif
