#include "server/worker.h"

#include "base/ledger.h"
#include "base/os/os.h"
#include "base/os/thread.h"
#include "server/handle.h"

#include <stdio.h>
#include <stdlib.h>

/* How long the worker sleeps with no model, and while every reply waits for memory. */
static const double IDLE_SECONDS = 1, RETRY_SECONDS = 0.02;
static const double TRIM_SECONDS = 1;

static bool on_load_progress(void *context, const sl_progress *progress)
{
    struct worker *worker = context;
    pthread_mutex_lock(&worker->lock);
    worker->load_progress = *progress;
    worker->load_progress.item = NULL;
    if (progress->stage == SL_STAGE_DOWNLOAD && worker->changing && !worker->change)
        admin_memory_cover_download(worker, true);
    pthread_mutex_unlock(&worker->lock);
    return log_progress(worker->log, progress) && !worker->load_cancelled && !worker->closing;
}

static void on_notice(void *context, const char *line)
{
    log_warn(((struct worker *)context)->log, line);
}

/* The worker's thread. It holds the lock, except while it loads a model or runs a pass. */

static struct loaded_model *open_model(struct worker *worker, struct load_options *load, sl_error *error)
{
    log_clear(worker->log);
    load->engine.budget = budget_within_limit(load->engine.budget, &worker->observer);
    worker->request_memory.bytes = request_memory_for(load->engine.budget);
    return loaded_model_open(load, worker->options, worker->connection_bytes + worker->request_memory.bytes,
                             &worker->observer, error);
}

static void swap_model(struct worker *worker, struct model_change *change)
{
    struct loaded_model *old = worker->model;
    struct load_options previous = old ? old->load : (struct load_options){0};
    worker->model = NULL;
    pthread_mutex_unlock(&worker->lock);
    if (old)
        loaded_model_close(old);
    struct loaded_model *model = change->load ? open_model(worker, change->load, change->error) : NULL;
    change->ok = model || !change->load;
    worker->load_cancelled = false;
    if (!change->ok && *previous.path && !worker->closing) {
        sl_error error;
        model = open_model(worker, &previous, &error);
        if (!model)
            log_warn(worker->log, error.message);
    }
    pthread_mutex_lock(&worker->lock);
    worker->model = model;
    if (!model)
        worker->request_memory.bytes = request_memory_for(worker->budget);
    if (!change->ok)
        return;
    /* The default model's options are kept for as long as on-demand models take its place. */
    if (!model || !model->load.on_demand)
        worker->default_model = (struct load_options){0};
    else if (*previous.path && !previous.on_demand)
        worker->default_model = previous;
}

static void carry_out(struct worker *worker, struct model_change *change)
{
    if (worker->load_cancelled || worker->closing)
        (void)FAIL_CANCELLED(change->error);
    else
        swap_model(worker, change);
    worker->change = NULL;
    pthread_cond_broadcast(&worker->changed);
}

static void admit(struct worker *worker, struct request_handle *arrivals)
{
    struct request_handle **link = &worker->admitted;
    while (*link)
        link = &(*link)->next;
    *link = arrivals;
    for (struct request_handle *handle = arrivals; handle; handle = handle->next)
        handle->ended = !session_admit(worker->model->session, &handle->task);
}

/* Returns whether there was a pass to run. */
static bool step(struct worker *worker, double *next_trim)
{
    struct loaded_model *model = worker->model;
    struct request_handle *arrivals = worker->inbox;
    worker->inbox = NULL;
    bool memory_returns = model->replies_leaving || worker->admin_memory.granted;
    pthread_mutex_unlock(&worker->lock);

    worker->progress_at = os_seconds();
    admit(worker, arrivals);
    if (os_seconds() >= *next_trim) {
        os_trim_heap(); /* left alone, the allocator keeps megabytes of what ended requests freed */
        *next_trim = os_seconds() + TRIM_SECONDS;
    }
    bool ran = session_step(model->session, memory_returns);

    pthread_mutex_lock(&worker->lock);
    if (ran)
        worker->last_pass_at = os_seconds();
    reply_memory_update(worker);
    monitor_update(model->monitor, &worker->engine_counts);
    return ran;
}

static bool may_change(const struct worker *worker)
{
    return worker->change && (!worker->users || worker->load_cancelled);
}

static bool is_finished(const struct worker *worker)
{
    return worker->closing && !worker->users && !worker->changing;
}

static bool has_work(const struct worker *worker)
{
    return worker->inbox || worker->admin_memory.pending || may_change(worker) || is_finished(worker);
}

static double sleep_seconds(const struct worker *worker)
{
    if (!worker->model)
        return IDLE_SECONDS;
    return worker->open_requests ? RETRY_SECONDS : session_idle_seconds(worker->model->session);
}

static void *run(void *context)
{
    struct worker *worker = context;
    double next_trim = 0;
    pthread_mutex_lock(&worker->lock);
    while (!is_finished(worker)) {
        if (worker->admin_memory.pending)
            admin_memory_update(worker);
        bool ran = false;
        if (may_change(worker))
            carry_out(worker, worker->change);
        else if (worker->model)
            ran = step(worker, &next_trim);
        if (!ran && !has_work(worker))
            thread_timed_wait(&worker->changed, &worker->lock, sleep_seconds(worker));
    }
    swap_model(worker, &(struct model_change){0});
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

/* The other threads */

bool worker_start(struct worker *worker, sl_error *error)
{
    worker->observer = (sl_observer){.context = worker, .progress = on_load_progress, .notice = on_notice};
    worker->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    worker->choosing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    worker->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    return thread_start_with_stack(&worker->thread, SERVER_STACK_BYTES, run, worker, error);
}

bool worker_drain(struct worker *worker, double seconds)
{
    double until = os_seconds() + seconds;
    pthread_mutex_lock(&worker->lock);
    worker->draining = true;
    for (double left = seconds; worker->users && left > 0; left = until - os_seconds())
        thread_timed_wait(&worker->changed, &worker->lock, MIN(left, 1));
    bool drained = !worker->users;
    pthread_mutex_unlock(&worker->lock);
    return drained;
}

void worker_cancel(struct worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    worker->draining = true;
    worker->closing = true;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

void worker_stop(struct worker *worker)
{
    pthread_join(worker->thread, NULL);
    pthread_cond_destroy(&worker->changed);
    pthread_mutex_destroy(&worker->lock);
    pthread_mutex_destroy(&worker->choosing);
}

/* Checking a model's headers before its download takes admin memory, beside the model that still serves. */
static uint64_t resize_header_memory(void *context, uint64_t bytes)
{
    struct worker *worker = context;
    if (worker->checks_headers)
        admin_memory_close(worker);
    worker->checks_headers = bytes && admin_memory_open(worker, &(struct http_error){0});
    return worker->checks_headers ? admin_memory_set(worker, bytes) : 0;
}

/* Downloads the model if need be. A NULL name gives an empty path. `name` may point into `path`. */
static bool resolve(struct worker *worker, const char *name, enum want want, char path[PATH_MAX],
                    sl_error *error)
{
    struct header_memory memory = {worker, resize_header_memory};
    char *address = name ? api_resolve(name, want, &memory, &worker->observer, error) : NULL;
    pthread_mutex_lock(&worker->lock);
    admin_memory_cover_download(worker, false);
    pthread_mutex_unlock(&worker->lock);
    bool ok = address || !name;
    if (snprintf(path, PATH_MAX, "%s", address ? address : "") >= PATH_MAX)
        ok = FAIL(error, SL_ERROR_ARGUMENT, "the model's path is too long; move it to a shorter one");
    free(address);
    return ok;
}

static bool begin_change(struct worker *worker, struct http_error *failure)
{
    bool ok = true;
    pthread_mutex_lock(&worker->lock);
    if (worker->draining) {
        ok = REFUSE(failure, HTTP_UNAVAILABLE, SHUTTING_DOWN);
    } else if (worker->changing) {
        ok = REFUSE(failure, HTTP_CONFLICT, "a model is loading; wait, or POST /admin/load/cancel");
    } else {
        worker->changing = true;
        worker->load_cancelled = false;
        worker->load_progress = (sl_progress){.stage = SL_STAGE_MEASURE};
    }
    pthread_mutex_unlock(&worker->lock);
    return ok;
}

/* Waits while the worker carries out `change`, unless that is NULL, and then lets another change begin. */
static void end_change(struct worker *worker, struct model_change *change)
{
    pthread_mutex_lock(&worker->lock);
    worker->change = change;
    pthread_cond_broadcast(&worker->changed);
    while (worker->change)
        pthread_cond_wait(&worker->changed, &worker->lock);
    worker->changing = false;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

bool worker_pull(struct worker *worker, const char *model, struct http_error *failure)
{
    if (!begin_change(worker, failure))
        return false;
    char path[PATH_MAX];
    bool found = resolve(worker, model, WANT_DRAFTER, path, &failure->error);
    end_change(worker, NULL);
    return found;
}

bool worker_change_model(struct worker *worker, struct load_options *load, const char *model,
                         const char *drafter, struct http_error *failure)
{
    if (!begin_change(worker, failure))
        return false;
    struct model_change change = {load, .error = &failure->error};
    bool found = !load || (resolve(worker, model, WANT_MODEL, load->path, change.error) &&
                           resolve(worker, drafter, WANT_DRAFTER, load->drafter_path, change.error));
    end_change(worker, found ? &change : NULL);
    return change.ok;
}

bool worker_cancel_change(struct worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    bool changing = worker->changing;
    worker->load_cancelled = changing;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    return changing;
}

struct loaded_model *worker_ready_model(const struct worker *worker, struct http_error *failure)
{
    if (worker->model && !worker->draining && !worker_is_loading(worker))
        return worker->model;
    const char *obstacle =
        worker_is_loading(worker) ? STILL_LOADING : "no model is loaded; POST one to /admin/load";
    (void)REFUSE(failure, HTTP_UNAVAILABLE, "%s", worker->draining ? SHUTTING_DOWN : obstacle);
    return NULL;
}

void worker_release(struct worker *worker, uint64_t reply_bytes)
{
    pthread_mutex_lock(&worker->lock);
    worker->model->reply_bytes -= reply_bytes;
    worker->users--;
    if (!worker->users)
        pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}
