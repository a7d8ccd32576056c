#include "server/backlog.h"

#include "base/os/os.h"

enum {
    /* For each byte of a reply: the parser's two copies, two transcripts and the JSON, each as it grows. */
    TEXT_COPIES = 16,
    JSON_SCORE_BYTES = 256, /* for each log probability, as the JSON grows */
    GRAIN = 16 * KIB,
};

/* What it holds now, and what it will take to write. */
struct need {
    uint64_t text, scores, json;
};

static struct need need_of(const struct ticket *ticket)
{
    const struct generation *g = &ticket->task.generation;
    struct need need = {.text = TEXT_COPIES * MAX(g->parser.input.count, ticket->transcript.bytes) +
                                2 * sizeof(sl_token) * g->tokens.capacity};
    if (ticket->top_logprobs < 0)
        return need;
    size_t written_at_once = ticket->keeps_scores ? g->tokens.count : SLICE_SCORES;
    need.scores = sizeof(struct score) * (ticket->scores.capacity + 2 * written_at_once);
    need.json = JSON_SCORE_BYTES * written_at_once * (size_t)(ticket->top_logprobs + 2);
    return need;
}

/* Requests keep the other half, for their keys and values. */
static uint64_t most_borrowed(const struct loaded_model *loaded)
{
    return loaded->spare_bytes / 2;
}

/* A stream's backlog is left out, since it goes as the client reads. */
static bool could_fit_alone(const struct ticket *ticket, struct need need)
{
    const struct worker *host = ticket->host;
    uint64_t lasting = need.text + need.json + (ticket->keeps_scores ? need.scores : 0);
    uint64_t for_request = *ticket->account - ticket->held;
    return for_request + lasting + GRAIN <= host->share.bytes + most_borrowed(host->loaded);
}

static void take_from_share(struct ticket *ticket, uint64_t bytes, uint64_t share_limit)
{
    struct request_memory *share = &ticket->host->share;
    bytes = MIN(bytes, saturating_sub(share_limit, share->held));
    if (bytes && share_hold(share, ticket->account, bytes, &(struct http_error){0}))
        ticket->held += bytes;
}

static void borrow(struct ticket *ticket, uint64_t bytes)
{
    struct loaded_model *loaded = ticket->host->loaded;
    bytes = MIN(bytes, saturating_sub(most_borrowed(loaded), loaded->borrowed));
    if (!bytes || !session_charge(loaded->session, bytes, &(sl_error){0}))
        return;
    ticket->borrowed += bytes;
    loaded->borrowed += bytes;
}

static uint64_t lack(const struct ticket *ticket, uint64_t bytes)
{
    return saturating_sub(bytes, ticket->held + ticket->borrowed);
}

/* Half of the share is left to new requests for as long as the weights have room to lend. */
static bool cover(struct ticket *ticket, uint64_t bytes)
{
    uint64_t share_bytes = ticket->host->share.bytes;
    take_from_share(ticket, lack(ticket, bytes), share_bytes / 2);
    borrow(ticket, lack(ticket, bytes));
    take_from_share(ticket, lack(ticket, bytes), share_bytes);
    return !lack(ticket, bytes);
}

static void shed(struct ticket *ticket, uint64_t bytes)
{
    uint64_t excess = saturating_sub(ticket->held + ticket->borrowed, bytes);
    uint64_t returned = MIN(excess, ticket->borrowed);
    ticket->borrowed -= returned;
    ticket->host->loaded->borrowed -= returned;
    ticket->held -= excess - returned;
    share_let_go(&ticket->host->share, ticket->account, excess - returned);
}

static void give_up(struct ticket *ticket)
{
    ticket->abandoned = true;
    pthread_cond_signal(&ticket->news);
}

/* The JSON of a whole reply is paid for only at its end, so that replies can take turns at that. */
static void provide_for(struct ticket *ticket)
{
    struct need need = need_of(ticket);
    bool writes = ticket->ended || !ticket->keeps_scores;
    uint64_t bytes = round_up(need.text + need.scores + (writes ? need.json : 0), GRAIN);
    uint64_t before = ticket->held + ticket->borrowed;
    if (!ticket->abandoned && !could_fit_alone(ticket, need)) {
        (void)REFUSE(&ticket->loss, HTTP_TOO_LARGE,
                     "the reply has outgrown the %s that the budget has for it; ask for fewer tokens or log "
                     "probabilities, stream it, or raise the budget",
                     size_text(ticket->host->share.bytes + most_borrowed(ticket->host->loaded)).text);
        give_up(ticket);
    }
    bool waits = !ticket->abandoned && !ticket->host->closing && !cover(ticket, bytes);
    /* One that waits keeps no part of what it lacks, or two could each hold what the other needs. */
    shed(ticket, waits ? before : bytes);
    ticket->task.generation.paused = waits;
}

/* Clients that neither send nor read are cut off after the idle timeout. So if nothing has moved for longer,
 * the paused replies are waiting for each other. */
static void break_deadlock(struct worker *host)
{
    struct ticket *youngest = NULL;
    for (struct ticket *ticket = host->admitted; ticket; ticket = ticket->next)
        youngest = ticket->task.generation.paused ? ticket : youngest;
    if (!youngest || os_seconds() < host->moved_at + 2.0 * host->options->idle_seconds)
        return;
    (void)REFUSE(&youngest->loss, HTTP_BUSY,
                 "other requests hold the memory that this reply needs; try again later");
    give_up(youngest);
    host->moved_at = os_seconds();
}

void backlog_settle(struct worker *host, bool ran)
{
    struct loaded_model *loaded = host->loaded;
    sl_session *session = loaded->session;
    uint64_t borrowed_by_running = 0;
    session_let_go(session, session->held - loaded->borrowed);
    for (struct ticket **link = &host->admitted, *ticket; (ticket = *link);) {
        provide_for(ticket);
        if (ticket->ended && !ticket->task.generation.paused) {
            *link = ticket->next;
            ticket_finish(ticket);
        } else {
            borrowed_by_running += ticket->ended ? 0 : ticket->borrowed;
            link = &ticket->next;
        }
    }
    loaded->engine->scheduler.held_for_while = host->loan.lent || loaded->borrowed > borrowed_by_running;
    if (ran)
        host->moved_at = os_seconds();
    break_deadlock(host);
}

void backlog_release(struct ticket *ticket)
{
    if (!ticket->borrowed)
        return;
    pthread_mutex_lock(&ticket->host->lock);
    ticket->host->loaded->borrowed -= ticket->borrowed;
    pthread_mutex_unlock(&ticket->host->lock);
}
