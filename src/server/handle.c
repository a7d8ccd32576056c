#include "server/handle.h"

#include "base/os/os.h"
#include "base/os/thread.h"

#include <stdlib.h>
#include <xxhash.h>

/* The task's callbacks, on the worker */

static bool on_progress(void *context, const sl_progress *progress)
{
    struct request_handle *handle = context;
    size_t before = progress->stage == SL_STAGE_DECODE ? handle->task.generation.prompt.count : 0;
    handle->progress = before + progress->done;
    handle->worker->progress_at = os_seconds();
    return !handle->abandoned && !handle->worker->closing;
}

/* Copies the parser's new output for the connection. Call it with the lock. */
static bool publish(struct request_handle *handle)
{
    const struct reply_parser *parser = &handle->task.generation.parser;
    pthread_cond_signal(&handle->updated);
    return handle->api->prefill_only ||
           transcript_catch_up(&handle->transcript, parser->parts.items, parser->parts.count, SIZE_MAX,
                               &handle->failure.error);
}

static bool on_output(void *context)
{
    struct request_handle *handle = context;
    pthread_mutex_lock(&handle->worker->lock);
    bool kept = publish(handle);
    pthread_mutex_unlock(&handle->worker->lock);
    return kept;
}

static bool on_logprob(void *context, const struct logprob *logprob)
{
    struct request_handle *handle = context;
    struct buffered_logprob entry = {*logprob, handle->transcript.bytes};
    pthread_mutex_lock(&handle->worker->lock);
    bool kept = ARRAY_PUSH(&handle->logprobs, entry, &handle->failure.error);
    pthread_mutex_unlock(&handle->worker->lock);
    return kept;
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct request_handle *handle = context;
    handle->logits_hash = XXH3_64bits_withSeed(logits, count * sizeof *logits, handle->logits_hash);
    return true;
}

static void on_done(void *context)
{
    struct request_handle *handle = context;
    handle->ended = true;
}

void handle_finish(struct request_handle *handle)
{
    struct worker *worker = handle->worker;
    const sl_result *result = &handle->task.generation.result;
    if (result->count) {
        worker->reply_counts.replies++;
        worker->reply_counts.prompt_tokens += result->prompt_count;
        worker->reply_counts.cached_tokens += result->cached_tokens;
        worker->reply_counts.generated_tokens += result->count;
        worker->reply_counts.first_token_seconds += result->prefill_seconds;
    }
    worker->open_requests--;
    handle->done = true;
    publish(handle);
}

/* The connection's side */

void handle_init(struct request_handle *handle)
{
    handle->updated = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    handle->task.params.context = handle;
    handle->task.params.on_logits = handle->api->hashes_logits ? on_logits : NULL;
    struct generation *g = &handle->task.generation;
    g->context = handle;
    g->on_progress = on_progress;
    if (handle->api->top_logprobs >= 0) {
        g->on_logprob = on_logprob;
        g->top_logprobs = (uint32_t)handle->api->top_logprobs;
    }
    g->on_output = on_output;
    g->on_done = on_done;
}

bool handle_submit(struct request_handle *handle, struct http_error *failure)
{
    struct worker *worker = handle->worker;
    size_t limit = (size_t)worker->options->max_batch + worker->options->max_queue;
    pthread_mutex_lock(&worker->lock);
    handle->submitted = worker->open_requests < limit;
    if (handle->submitted) {
        struct request_handle **link = &worker->inbox;
        while (*link)
            link = &(*link)->next;
        *link = handle;
        if (!worker->open_requests)
            worker->progress_at = os_seconds();
        worker->open_requests++;
        pthread_cond_broadcast(&worker->changed);
    }
    pthread_mutex_unlock(&worker->lock);
    return handle->submitted ||
           REFUSE(failure, HTTP_BUSY,
                  "the server already has %zu requests; try again later, or raise --max-queue", limit);
}

static size_t logprobs_waiting(const struct request_handle *handle)
{
    return handle->logprobs.count - handle->logprobs_collected;
}

/* The text goes no further than the log probabilities that come with it. Call it with the lock. */
static bool collect_slice(struct request_handle *handle, struct api_response *res, sl_error *error)
{
    struct transcript *transcript = &res->transcript;
    struct logprobs *logprobs = &res->logprobs;
    size_t count =
        handle->keeps_logprobs ? logprobs_waiting(handle) : MIN(logprobs_waiting(handle), SLICE_LOGPROBS);
    if (!ARRAY_RESERVE(logprobs, count, error))
        return false;
    for (size_t i = 0; i < count; i++)
        logprobs->items[logprobs->count++] = handle->logprobs.items[handle->logprobs_collected++].logprob;
    size_t byte_limit = transcript->bytes + SLICE_BYTES;
    if (logprobs_waiting(handle)) {
        byte_limit = MIN(byte_limit, handle->logprobs.items[handle->logprobs_collected].bytes_before);
    } else {
        free(handle->logprobs.items);
        handle->logprobs.items = NULL;
        handle->logprobs.count = handle->logprobs.capacity = handle->logprobs_collected = 0;
    }
    return transcript_catch_up(transcript, handle->transcript.parts.items, handle->transcript.parts.count,
                               byte_limit, error);
}

bool handle_collect(struct request_handle *handle, double seconds, struct api_response *res, bool *done,
                    struct http_error *failure)
{
    struct worker *worker = handle->worker;
    pthread_mutex_lock(&worker->lock);
    if (!transcript_is_behind(&res->transcript, &handle->transcript) &&
        logprobs_waiting(handle) < SLICE_LOGPROBS && !handle->done)
        thread_timed_wait(&handle->updated, &worker->lock, seconds);
    bool ok = handle->failure.error.status == SL_OK;
    if (!ok)
        *failure = handle->failure;
    ok = ok && collect_slice(handle, res, &failure->error);
    *done = handle->done && !logprobs_waiting(handle) &&
            !transcript_is_behind(&res->transcript, &handle->transcript);
    pthread_mutex_unlock(&worker->lock);
    return ok;
}

void handle_close(struct request_handle *handle)
{
    if (handle->submitted) {
        handle->abandoned = true;
        pthread_mutex_lock(&handle->worker->lock);
        while (!handle->done)
            pthread_cond_wait(&handle->updated, &handle->worker->lock);
        pthread_mutex_unlock(&handle->worker->lock);
        pthread_cond_destroy(&handle->updated);
    }
    transcript_free(&handle->transcript);
    free(handle->logprobs.items);
    task_clear(&handle->task);
}
