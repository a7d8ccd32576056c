#include "server/handle.h"

#include "base/os/timed_wait.h"

#include <stdlib.h>
#include <xxhash.h>

static bool on_progress(void *context, const sl_progress *progress)
{
    struct ticket *ticket = context;
    size_t before = progress->stage == SL_STAGE_DECODE ? ticket->task.generation.prompt.count : 0;
    ticket->progress = before + progress->done;
    ticket->host->progress_at = os_seconds();
    return !ticket->abandoned && !ticket->host->closing;
}

/* The lock is held. */
static bool publish(struct ticket *ticket)
{
    const struct parser *parser = &ticket->task.generation.parser;
    pthread_cond_signal(&ticket->news);
    return ticket->is_mute || transcript_catch_up(&ticket->transcript, parser->parts.items,
                                                  parser->parts.count, SIZE_MAX, &ticket->loss.error);
}

static bool on_output(void *context)
{
    struct ticket *ticket = context;
    pthread_mutex_lock(&ticket->host->lock);
    bool kept = publish(ticket);
    pthread_mutex_unlock(&ticket->host->lock);
    return kept;
}

static bool on_token(void *context, sl_token token, const float *logits, uint32_t vocab_size)
{
    struct ticket *ticket = context;
    struct score score = {logprob_of(token, logits, vocab_size, (uint32_t)ticket->top_logprobs),
                          ticket->transcript.bytes};
    pthread_mutex_lock(&ticket->host->lock);
    bool kept = ARRAY_PUSH(&ticket->scores, score, &ticket->loss.error);
    pthread_mutex_unlock(&ticket->host->lock);
    return kept;
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct ticket *ticket = context;
    ticket->logits_hash = XXH3_64bits_withSeed(logits, count * sizeof *logits, ticket->logits_hash);
    return true;
}

static bool on_pass(void *context, const sl_pass *pass)
{
    const struct ticket *ticket = context;
    monitor_add_round(&ticket->host->loaded->monitor, pass);
    return true;
}

static void on_done(void *context)
{
    struct ticket *ticket = context;
    ticket->ended = true;
}

void ticket_admit(struct ticket *ticket, sl_session *session)
{
    struct generation *generation = &ticket->task.generation;
    generation->failed = !session_admit(session, generation, &generation->error);
    ticket->ended = generation->failed;
}

void ticket_finish(struct ticket *ticket)
{
    struct worker *host = ticket->host;
    const sl_result *result = &ticket->task.generation.result;
    if (result->count) {
        host->counts.generations++;
        host->counts.prompt_tokens += result->prompt_count;
        host->counts.cached_tokens += result->cached_tokens;
        host->counts.generated_tokens += result->count;
        host->counts.first_token_seconds += result->prefill_seconds;
    }
    host->tickets--;
    ticket->done = true;
    publish(ticket);
}

static void attach(struct ticket *ticket)
{
    sl_request *request = &ticket->task.params;
    struct generation *generation = &ticket->task.generation;
    ticket->news = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    ticket->observer = (sl_observer){sizeof ticket->observer, ticket, .progress = on_progress};
    request->context = ticket;
    request->on_logits = ticket->hashes_logits ? on_logits : NULL;
    request->on_pass = on_pass;
    generation->context = ticket;
    generation->observer = &ticket->observer;
    generation->on_token = ticket->top_logprobs >= 0 ? on_token : NULL;
    generation->on_output = on_output;
    generation->on_done = on_done;
}

bool ticket_submit(struct ticket *ticket, struct http_error *fault)
{
    struct worker *host = ticket->host;
    attach(ticket);
    size_t limit = (size_t)host->options->max_batch + host->options->max_queue;
    pthread_mutex_lock(&host->lock);
    ticket->submitted = host->tickets < limit;
    if (ticket->submitted) {
        struct ticket **link = &host->inbox;
        while (*link)
            link = &(*link)->next;
        *link = ticket;
        if (!host->tickets++)
            host->progress_at = os_seconds();
        pthread_cond_broadcast(&host->changed);
    }
    pthread_mutex_unlock(&host->lock);
    return ticket->submitted ||
           REFUSE(fault, HTTP_BUSY,
                  "the server already has %zu requests; try again later, or raise --max-queue", limit);
}

static size_t scores_waiting(const struct ticket *ticket)
{
    return ticket->scores.count - ticket->scores_collected;
}

/* The text goes no further than the log probabilities that come with it. The lock is held. */
static bool collect_slice(struct ticket *ticket, struct transcript *transcript, struct logprobs *logprobs,
                          sl_error *error)
{
    size_t count = ticket->keeps_scores ? scores_waiting(ticket) : MIN(scores_waiting(ticket), SLICE_SCORES);
    if (!ARRAY_RESERVE(logprobs, count, error))
        return false;
    for (size_t i = 0; i < count; i++)
        logprobs->items[logprobs->count++] = ticket->scores.items[ticket->scores_collected++].logprob;
    size_t byte_limit = transcript->bytes + SLICE_BYTES;
    if (scores_waiting(ticket)) {
        byte_limit = MIN(byte_limit, ticket->scores.items[ticket->scores_collected].bytes_before);
    } else {
        free(ticket->scores.items);
        ticket->scores.items = NULL;
        ticket->scores.count = ticket->scores.capacity = ticket->scores_collected = 0;
    }
    return transcript_catch_up(transcript, ticket->transcript.parts.items, ticket->transcript.parts.count,
                               byte_limit, error);
}

bool ticket_collect(struct ticket *ticket, double seconds, struct transcript *transcript,
                    struct logprobs *logprobs, bool *done, struct http_error *fault)
{
    struct worker *host = ticket->host;
    pthread_mutex_lock(&host->lock);
    if (!transcript_is_behind(transcript, &ticket->transcript) && scores_waiting(ticket) < SLICE_SCORES &&
        !ticket->done)
        timed_wait(&ticket->news, &host->lock, seconds);
    bool ok = ticket->loss.error.status == SL_OK;
    if (!ok)
        *fault = ticket->loss;
    ok = ok && collect_slice(ticket, transcript, logprobs, &fault->error);
    *done = ticket->done && !scores_waiting(ticket) && !transcript_is_behind(transcript, &ticket->transcript);
    pthread_mutex_unlock(&host->lock);
    return ok;
}

void ticket_close(struct ticket *ticket)
{
    if (ticket->submitted) {
        ticket->abandoned = true;
        pthread_mutex_lock(&ticket->host->lock);
        while (!ticket->done)
            pthread_cond_wait(&ticket->news, &ticket->host->lock);
        pthread_mutex_unlock(&ticket->host->lock);
        pthread_cond_destroy(&ticket->news);
    }
    transcript_free(&ticket->transcript);
    free(ticket->scores.items);
    task_clear(&ticket->task);
}
