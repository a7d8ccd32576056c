#include "server/ticket.h"

#include "server/timed_wait.h"

#include <stdlib.h>
#include <xxhash.h>

static bool on_progress(void *context, const sl_progress *progress)
{
    struct ticket *ticket = context;
    size_t before = progress->stage == SL_STAGE_DECODE ? ticket->generation.prompt.count : 0;
    ticket->progress = before + progress->done;
    ticket->host->progress_at = os_seconds();
    return !ticket->abandoned && !ticket->host->closing;
}

/* The lock is held. */
static bool hold_news(struct ticket *ticket)
{
    uint64_t bytes = ticket->text.capacity + ticket->logprobs.capacity * sizeof *ticket->logprobs.items;
    if (bytes > ticket->held &&
        !share_hold(&ticket->host->share, ticket->account, bytes - ticket->held, &ticket->loss))
        return false;
    ticket->held = bytes;
    return true;
}

static bool on_text(void *context, const char *text, size_t length)
{
    struct ticket *ticket = context;
    pthread_mutex_lock(&ticket->host->lock);
    bool kept = string_append(&ticket->text, text, length, &ticket->loss.error) && hold_news(ticket);
    pthread_cond_signal(&ticket->news);
    pthread_mutex_unlock(&ticket->host->lock);
    return kept;
}

static bool on_token(void *context, sl_token token, const float *logits, uint32_t vocabulary)
{
    struct ticket *ticket = context;
    struct logprob logprob = logprob_of(token, logits, vocabulary, (uint32_t)ticket->rivals);
    pthread_mutex_lock(&ticket->host->lock);
    bool kept = ARRAY_PUSH(&ticket->logprobs, logprob, &ticket->loss.error) && hold_news(ticket);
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
    struct host *host = ticket->host;
    const sl_result *result = &ticket->generation.result;
    pthread_mutex_lock(&host->lock);
    if (result->count) {
        host->counts.generations++;
        host->counts.prompt_tokens += result->prompt_count;
        host->counts.cached_tokens += result->cached_tokens;
        host->counts.generated_tokens += result->count;
        host->counts.first_token_seconds += result->prefill_seconds;
    }
    host->tickets--;
    ticket->done = true;
    pthread_cond_signal(&ticket->news);
    pthread_mutex_unlock(&host->lock);
}

bool ticket_submit(struct ticket *ticket, struct fault *fault)
{
    struct host *host = ticket->host;
    ticket->news = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    ticket->observer = (sl_observer){sizeof ticket->observer, ticket, .progress = on_progress};
    ticket->request.context = ticket;
    ticket->request.on_text = on_text;
    ticket->request.on_logits = ticket->hashes_logits ? on_logits : NULL;
    ticket->request.on_pass = on_pass;
    ticket->generation.observer = &ticket->observer;
    ticket->generation.on_token = ticket->rivals >= 0 ? on_token : NULL;
    ticket->generation.on_done = on_done;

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

void ticket_admit(struct ticket *ticket, struct engine *engine)
{
    if (engine_submit(engine, &ticket->generation, &ticket->generation.error))
        return;
    ticket->generation.failed = true;
    on_done(ticket);
}

bool ticket_collect(struct ticket *ticket, double seconds, struct string *text, struct logprobs *logprobs,
                    bool *done, struct fault *fault)
{
    struct host *host = ticket->host;
    pthread_mutex_lock(&host->lock);
    if (!ticket->text.count && !ticket->done)
        timed_wait(&ticket->news, &host->lock, seconds);
    bool ok = ticket->loss.error.status == SL_OK;
    if (!ok)
        *fault = ticket->loss;
    ok = ok && string_append(text, ticket->text.items, ticket->text.count, &fault->error);
    for (size_t i = 0; ok && i < ticket->logprobs.count; i++)
        ok = ARRAY_PUSH(logprobs, ticket->logprobs.items[i], &fault->error);
    ticket->text.count = ticket->logprobs.count = 0;
    *done = ticket->done;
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
        share_let_go(&ticket->host->share, ticket->account, ticket->held);
    }
    free(ticket->text.items);
    free(ticket->logprobs.items);
    free(ticket->generation.prompt.items);
    free(ticket->generation.tokens.items);
}
