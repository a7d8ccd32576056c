#include "server/memory.h"

#include "base/ledger.h"
#include "base/os/os.h"
#include "server/handle.h"

/* Request memory */

uint64_t request_memory_for(uint64_t budget)
{
    enum { PARTS = 64, LEAST = 11 * MIB, MOST = 384 * MIB };
    if (!budget)
        budget = os_available_memory();
    return MIN(MAX(budget / PARTS, LEAST), MOST);
}

static bool add_within(_Atomic uint64_t *total, uint64_t bytes, uint64_t limit)
{
    uint64_t before = *total;
    do {
        if (before + bytes > limit)
            return false;
    } while (!atomic_compare_exchange_weak(total, &before, before + bytes));
    return true;
}

/* The account grows first and shrinks last, so a request that is alone never finds the memory busy. */
bool request_memory_hold(struct request_memory *memory, _Atomic uint64_t *account, uint64_t bytes,
                         struct http_error *failure)
{
    uint64_t room = memory->bytes;
    if (!add_within(account, bytes, room))
        return REFUSE(failure, HTTP_TOO_LARGE,
                      "the request needs more than the %s of the budget that requests share; send less, or "
                      "raise the budget",
                      size_text(room).text);
    if (!add_within(&memory->held, bytes, room)) {
        *account -= bytes;
        return REFUSE(failure, HTTP_BUSY,
                      "other requests hold the memory that this one needs; try again later");
    }
    return true;
}

void request_memory_release(struct request_memory *memory, _Atomic uint64_t *account, uint64_t bytes)
{
    memory->held -= bytes;
    *account -= bytes;
}

/* Reply memory */

enum {
    /* For each byte of a reply: the parser's two copies, two transcripts and the JSON, each as it grows. */
    TEXT_COPIES = 16,
    JSON_LOGPROB_BYTES = 256, /* for each log probability, as the JSON grows */
    GRAIN = 16 * KIB,
};

/* What a reply holds now, and the JSON that writing it will take. */
struct reply_needs {
    uint64_t text, logprobs, json;
};

static struct reply_needs needs_of(const struct request_handle *handle)
{
    const struct generation *g = &handle->task.generation;
    size_t text_bytes = MAX(g->parser.input.count, handle->transcript.bytes);
    struct reply_needs needs = {.text = TEXT_COPIES * text_bytes + 2 * sizeof(sl_token) * g->tokens.capacity};
    if (handle->api->top_logprobs < 0)
        return needs;
    size_t written_at_once = handle->keeps_logprobs ? g->tokens.count : SLICE_LOGPROBS;
    needs.logprobs = sizeof(struct buffered_logprob) * (handle->logprobs.capacity + 2 * written_at_once);
    needs.json = JSON_LOGPROB_BYTES * written_at_once * (size_t)(handle->api->top_logprobs + 2);
    return needs;
}

/* The KV cache keeps the other half of what is spare. With none, each reply would be cut at its next page. */
static uint64_t weights_limit(const struct loaded_model *model)
{
    return model->info.spare_bytes / 2;
}

/* A stream's unsent log probabilities do not count, since they go as the client reads. */
static bool could_fit_alone(const struct request_handle *handle, struct reply_needs needs)
{
    const struct worker *worker = handle->worker;
    uint64_t lasting = needs.text + needs.json + (handle->keeps_logprobs ? needs.logprobs : 0);
    uint64_t for_request = *handle->account - handle->from_requests;
    return for_request + lasting + GRAIN <= worker->request_memory.bytes + weights_limit(worker->model);
}

static void take_from_requests(struct request_handle *handle, uint64_t bytes, uint64_t limit)
{
    struct request_memory *memory = &handle->worker->request_memory;
    bytes = MIN(bytes, saturating_sub(limit, memory->held));
    if (bytes && request_memory_hold(memory, handle->account, bytes, &(struct http_error){0}))
        handle->from_requests += bytes;
}

static void take_from_weights(struct request_handle *handle, uint64_t bytes)
{
    struct loaded_model *model = handle->worker->model;
    bytes = MIN(bytes, saturating_sub(weights_limit(model), model->reply_bytes));
    if (!bytes || !session_try_hold(model->session, bytes, &(sl_error){0}))
        return;
    handle->from_weights += bytes;
    model->reply_bytes += bytes;
    model->session_bytes += bytes;
}

static uint64_t shortfall(const struct request_handle *handle, uint64_t bytes)
{
    return saturating_sub(bytes, handle->from_requests + handle->from_weights);
}

/* Half of the request memory is left to new requests, for as long as the weights have room to give. */
static bool cover(struct request_handle *handle, uint64_t bytes)
{
    uint64_t request_bytes = handle->worker->request_memory.bytes;
    take_from_requests(handle, shortfall(handle, bytes), request_bytes / 2);
    take_from_weights(handle, shortfall(handle, bytes));
    take_from_requests(handle, shortfall(handle, bytes), request_bytes);
    return !shortfall(handle, bytes);
}

static void shrink_to(struct request_handle *handle, uint64_t bytes)
{
    uint64_t excess = saturating_sub(handle->from_requests + handle->from_weights, bytes);
    uint64_t returned = MIN(excess, handle->from_weights);
    handle->from_weights -= returned;
    handle->worker->model->reply_bytes -= returned;
    handle->from_requests -= excess - returned;
    request_memory_release(&handle->worker->request_memory, handle->account, excess - returned);
}

static void abandon(struct request_handle *handle)
{
    handle->abandoned = true;
    pthread_cond_signal(&handle->updated);
}

/* The JSON of a whole reply is paid for only at its end, so that replies can use that memory one by one. */
static void provide_for(struct request_handle *handle)
{
    struct reply_needs needs = needs_of(handle);
    bool writes = handle->ended || !handle->keeps_logprobs;
    uint64_t bytes = round_up(needs.text + needs.logprobs + (writes ? needs.json : 0), GRAIN);
    uint64_t before = handle->from_requests + handle->from_weights;
    if (!handle->abandoned && !could_fit_alone(handle, needs)) {
        (void)REFUSE(
            &handle->failure, HTTP_TOO_LARGE,
            "the reply has outgrown the %s that the budget has for it; ask for fewer tokens or log "
            "probabilities, stream it, or raise the budget",
            size_text(handle->worker->request_memory.bytes + weights_limit(handle->worker->model)).text);
        abandon(handle);
    }
    bool waits = !handle->abandoned && !handle->worker->closing && !cover(handle, bytes);
    /* A paused reply keeps no part of its shortfall, or two could each hold what the other needs. */
    shrink_to(handle, waits ? before : bytes);
    handle->paused = waits;
    handle->task.generation.paused = waits;
}

/* Clients that neither send nor read are cut off after the idle timeout. So if nothing has moved for longer,
 * the paused replies are waiting for each other. */
static void break_deadlock(struct worker *worker)
{
    struct request_handle *youngest = NULL;
    for (struct request_handle *handle = worker->admitted; handle; handle = handle->next)
        if (handle->paused)
            youngest = handle;
    if (!youngest || os_seconds() < worker->last_pass_at + 2.0 * worker->options->idle_seconds)
        return;
    (void)REFUSE(&youngest->failure, HTTP_BUSY,
                 "other requests hold the memory that this reply needs; try again later");
    abandon(youngest);
    worker->last_pass_at = os_seconds();
}

void reply_memory_update(struct worker *worker)
{
    struct loaded_model *model = worker->model;
    session_release(model->session, model->session_bytes - model->reply_bytes);
    model->session_bytes = model->reply_bytes;
    uint64_t running_bytes = 0;
    struct request_handle **link = &worker->admitted;
    while (*link) {
        struct request_handle *handle = *link;
        provide_for(handle);
        if (!handle->ended)
            running_bytes += handle->from_weights;
        if (handle->ended && !handle->paused) {
            *link = handle->next;
            handle_finish(handle);
        } else {
            link = &handle->next;
        }
    }
    model->replies_leaving = model->reply_bytes > running_bytes;
    break_deadlock(worker);
}

/* Admin memory */

enum {
    PROGRAM_BYTES = 24 * MIB,  /* what the program and its libraries hold with no model */
    DOWNLOAD_BYTES = 16 * MIB, /* pages on their way to the disk, TLS, and buffers */
};

bool admin_memory_open(struct worker *worker, struct http_error *failure)
{
    pthread_mutex_lock(&worker->lock);
    while (worker->admin_memory.in_use)
        pthread_cond_wait(&worker->changed, &worker->lock);
    bool ok = !worker->draining && !worker->change;
    const char *obstacle = worker->draining ? SHUTTING_DOWN : STILL_LOADING;
    if (ok) {
        worker->admin_memory.in_use = true;
        worker->users++;
    }
    pthread_mutex_unlock(&worker->lock);
    return ok || REFUSE(failure, HTTP_UNAVAILABLE, "%s", obstacle);
}

uint64_t admin_memory_set(struct worker *worker, uint64_t bytes)
{
    struct admin_memory *admin = &worker->admin_memory;
    pthread_mutex_lock(&worker->lock);
    admin->wanted = bytes;
    admin->pending = true;
    pthread_cond_broadcast(&worker->changed);
    while (admin->pending)
        pthread_cond_wait(&worker->changed, &worker->lock);
    uint64_t granted = saturating_sub(admin->granted, admin->download);
    pthread_mutex_unlock(&worker->lock);
    return granted;
}

void admin_memory_close(struct worker *worker)
{
    os_trim_heap();
    admin_memory_set(worker, 0);
    pthread_mutex_lock(&worker->lock);
    worker->admin_memory.in_use = false;
    worker->users--;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

void admin_memory_cover_download(struct worker *worker, bool downloading)
{
    uint64_t bytes = downloading ? DOWNLOAD_BYTES : 0;
    if (worker->admin_memory.download == bytes)
        return;
    worker->admin_memory.download = bytes;
    worker->admin_memory.pending = true;
    pthread_cond_broadcast(&worker->changed);
}

static uint64_t room_with_no_model(const struct worker *worker)
{
    uint64_t budget = worker->budget ? worker->budget : os_available_memory() / 2;
    return saturating_sub(budget, PROGRAM_BYTES + worker->connection_bytes + worker->request_memory.bytes);
}

void admin_memory_update(struct worker *worker)
{
    struct admin_memory *admin = &worker->admin_memory;
    const struct loaded_model *model = worker->model;
    uint64_t wanted = admin->wanted + admin->download;
    if (model)
        admin->granted =
            session_take_from_weights(model->session, admin->granted, MIN(wanted, weights_limit(model)));
    else
        admin->granted = MIN(wanted, room_with_no_model(worker));
    admin->pending = false;
    pthread_cond_broadcast(&worker->changed);
}
