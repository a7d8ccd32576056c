#include "server/ticket.h"

#include "base/os.h"

#include <stdlib.h>

static bool on_progress(void *context, const sl_progress *progress)
{
    (void)progress;
    struct ticket *ticket = context;
    ticket->host->progress_at = os_seconds();
    return !ticket->abandoned && !ticket->host->closing;
}

static bool on_text(void *context, const char *text, size_t length)
{
    struct ticket *ticket = context;
    pthread_mutex_lock(&ticket->host->lock);
    bool kept = string_append(&ticket->text, text, length, &(sl_error){0});
    ticket->lost_output |= !kept;
    pthread_cond_signal(&ticket->news);
    pthread_mutex_unlock(&ticket->host->lock);
    return kept;
}

static bool on_token(void *context, sl_token token, const float *logits, uint32_t vocabulary)
{
    struct ticket *ticket = context;
    struct logprob logprob = logprob_of(token, logits, vocabulary, (uint32_t)ticket->rivals);
    pthread_mutex_lock(&ticket->host->lock);
    bool kept = ARRAY_PUSH(&ticket->logprobs, logprob, &(sl_error){0});
    ticket->lost_output |= !kept;
    pthread_mutex_unlock(&ticket->host->lock);
    return kept;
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
                    bool *done, sl_error *error)
{
    struct host *host = ticket->host;
    pthread_mutex_lock(&host->lock);
    if (!ticket->text.count && !ticket->done)
        host_wait(host, &ticket->news, seconds);
    bool ok = (!ticket->lost_output || FAIL_MEMORY(error)) &&
              string_append(text, ticket->text.items, ticket->text.count, error);
    for (size_t i = 0; ok && i < ticket->logprobs.count; i++)
        ok = ARRAY_PUSH(logprobs, ticket->logprobs.items[i], error);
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
    }
    free(ticket->text.items);
    free(ticket->logprobs.items);
    free(ticket->generation.prompt.items);
    free(ticket->generation.tokens.items);
}
