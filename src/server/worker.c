#include "server/worker.h"

#include "api/resolve.h"
#include "base/os/os.h"
#include "base/os/thread.h"
#include "base/os/timed_wait.h"
#include "server/backlog.h"

#include <stdlib.h>

/* With no model, and while every reply waits for memory. */
static const double IDLE_SECONDS = 1, RETRY_SECONDS = 0.02;
static const double TRIM_SECONDS = 1;

static bool on_load_progress(void *context, const sl_progress *progress)
{
    struct worker *host = context;
    pthread_mutex_lock(&host->lock);
    host->load = (sl_progress){progress->stage, NULL, progress->done, progress->total};
    if (progress->stage == SL_STAGE_DOWNLOAD && host->changing && !host->change)
        loan_cover_download(host, true);
    pthread_mutex_unlock(&host->lock);
    return log_progress(host->log, progress) && !host->load_cancelled && !host->closing;
}

static void on_notice(void *context, const char *line)
{
    log_warn(((struct worker *)context)->log, line);
}

/* The engine's thread. Each of these is called with the lock, and lets go of it for its work. */

static struct loaded_model *open_model(struct worker *host, struct load_options *order, sl_error *error)
{
    log_clear(host->log);
    order->engine.budget = budget_within_limit(order->engine.budget, &host->observer);
    host->share.bytes = share_of(order->engine.budget);
    return loaded_model_open(order, host->options, host->connection_bytes + host->share.bytes,
                             &host->observer, error);
}

/* The lock is held. */
static void note_absence(struct worker *host, const struct load_options *arrived, struct absentee *left)
{
    bool is_guest = arrived && arrived->is_guest;
    if (is_guest && (!left->order.path || left->order.is_guest))
        return;
    load_options_free(&host->absent.order);
    if (!is_guest)
        return;
    host->absent = *left;
    *left = (struct absentee){0};
}

static void swap(struct worker *host, struct change *change)
{
    struct loaded_model *old = host->loaded, *new = NULL;
    struct absentee left = {0};
    host->loaded = NULL;
    pthread_mutex_unlock(&host->lock);
    if (old) {
        left = (struct absentee){.prompt_limit = old->prompt_limit, .since = old->since};
        left.order = loaded_model_close(old);
    }
    change->ok = !change->order || (new = open_model(host, change->order, change->error));
    host->load_cancelled = false;
    sl_error error;
    if (!change->ok && left.order.path && !host->closing && !(new = open_model(host, &left.order, &error)))
        log_warn(host->log, error.message);
    pthread_mutex_lock(&host->lock);
    host->loaded = new;
    if (change->ok)
        note_absence(host, change->order, &left);
    load_options_free(&left.order);
}

static void carry_out(struct worker *host, struct change *change)
{
    if (host->load_cancelled || host->closing)
        error_set(change->error, SL_ERROR_CANCELLED, "cancelled");
    else
        swap(host, change);
    change->done = true;
    host->change = NULL;
    pthread_cond_broadcast(&host->changed);
}

static void admit(struct worker *host, struct ticket *arrivals)
{
    struct ticket **link = &host->admitted;
    while (*link)
        link = &(*link)->next;
    *link = arrivals;
    for (struct ticket *ticket = arrivals; ticket; ticket = ticket->next)
        ticket_admit(ticket, host->loaded->session);
}

/* Whether there was a pass to run. */
static bool step(struct worker *host, double *next_trim)
{
    struct engine *engine = host->loaded->engine;
    struct monitor *monitor = &host->loaded->monitor;
    struct ticket *arrivals = host->inbox;
    host->inbox = NULL;
    engine->scheduler.held_for_while |= host->loan.lent > 0;
    pthread_mutex_unlock(&host->lock);

    host->progress_at = os_seconds();
    uint64_t passes = engine->scheduler.passes, bytes_read = engine_meters(engine).bytes_read;
    admit(host, arrivals);
    if (os_seconds() >= *next_trim) {
        os_trim_heap(); /* left alone, the allocator keeps megabytes of what ended requests freed */
        *next_trim = os_seconds() + TRIM_SECONDS;
    }
    monitor_begin_step(monitor, engine);
    bool ran = session_step(host->loaded->session);

    pthread_mutex_lock(&host->lock);
    backlog_settle(host, ran);
    monitor_end_step(monitor, engine);
    host->counts.passes += engine->scheduler.passes - passes;
    host->counts.bytes_read += engine_meters(engine).bytes_read - bytes_read;
    host->counts.running = engine_running(engine);
    host->counts.kv_bytes = engine->model->kv.resident_bytes;
    host->counts.withheld_bytes = engine->ledger.withheld;
    return ran;
}

static bool may_change(const struct worker *host)
{
    return host->change && (!host->users || host->load_cancelled);
}

static bool is_finished(const struct worker *host)
{
    return host->closing && !host->users && !host->changing;
}

static bool has_work(const struct worker *host)
{
    return host->inbox || host->loan.due || may_change(host) || is_finished(host);
}

static double pause_of(const struct worker *host)
{
    if (!host->loaded)
        return IDLE_SECONDS;
    return host->tickets ? RETRY_SECONDS : pressure_pause(&host->loaded->engine->pressure);
}

static void *run(void *context)
{
    struct worker *host = context;
    double next_trim = 0;
    pthread_mutex_lock(&host->lock);
    while (!is_finished(host)) {
        if (host->loan.due)
            loan_settle(host);
        bool ran = false;
        if (may_change(host))
            carry_out(host, host->change);
        else if (host->loaded)
            ran = step(host, &next_trim);
        if (!ran && !has_work(host))
            timed_wait(&host->changed, &host->lock, pause_of(host));
    }
    swap(host, &(struct change){0});
    pthread_mutex_unlock(&host->lock);
    return NULL;
}

/* The other threads */

bool host_start(struct worker *host, sl_error *error)
{
    host->observer = (sl_observer){sizeof host->observer, host, on_load_progress, on_notice};
    host->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    host->choosing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    host->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    return thread_start_with_stack(&host->thread, SERVER_STACK_BYTES, run, host, error);
}

bool host_drain(struct worker *host, double seconds)
{
    double until = os_seconds() + seconds;
    pthread_mutex_lock(&host->lock);
    host->draining = true;
    for (double left = seconds; host->users && left > 0; left = until - os_seconds())
        timed_wait(&host->changed, &host->lock, MIN(left, 1));
    bool drained = !host->users;
    pthread_mutex_unlock(&host->lock);
    return drained;
}

void host_cancel(struct worker *host)
{
    pthread_mutex_lock(&host->lock);
    host->draining = true;
    host->closing = true;
    pthread_cond_broadcast(&host->changed);
    pthread_mutex_unlock(&host->lock);
}

void host_stop(struct worker *host)
{
    pthread_join(host->thread, NULL);
    pthread_cond_destroy(&host->changed);
    pthread_mutex_destroy(&host->lock);
    pthread_mutex_destroy(&host->choosing);
}

/* Reading a model's headers before its download takes memory beside the model that still serves. */
struct header_loan {
    struct worker *host;
    bool open;
};

static uint64_t lend(void *context, uint64_t bytes)
{
    struct header_loan *loan = context;
    if (loan->open)
        loan_close(loan->host);
    loan->open = bytes && loan_open(loan->host, &(struct http_error){0});
    return loan->open ? loan_set(loan->host, bytes) : 0;
}

static bool resolve(struct worker *host, const char *name, enum want want, char **path, sl_error *error)
{
    struct lender lender = {&(struct header_loan){host, false}, lend};
    *path = name ? api_resolve(name, want, &lender, &host->observer, error) : NULL;
    pthread_mutex_lock(&host->lock);
    loan_cover_download(host, false);
    pthread_mutex_unlock(&host->lock);
    return *path || !name;
}

static bool begin_change(struct worker *host, struct http_error *fault)
{
    pthread_mutex_lock(&host->lock);
    bool ok = host->draining ? REFUSE(fault, HTTP_UNAVAILABLE, SHUTTING_DOWN)
              : host->changing
                  ? REFUSE(fault, HTTP_CONFLICT, "a model is loading; wait, or POST /admin/load/cancel")
                  : true;
    if (ok) {
        host->changing = true;
        host->load_cancelled = false;
        host->load = (sl_progress){.stage = SL_STAGE_MEASURE};
    }
    pthread_mutex_unlock(&host->lock);
    return ok;
}

/* The lock is held. */
static void end_change(struct worker *host)
{
    host->change = NULL;
    host->changing = false;
    pthread_cond_broadcast(&host->changed);
}

bool host_pull(struct worker *host, const char *model, struct http_error *fault)
{
    if (!begin_change(host, fault))
        return false;
    char *path;
    bool found = resolve(host, model, WANT_DRAFTER, &path, &fault->error);
    free(path);
    pthread_mutex_lock(&host->lock);
    end_change(host);
    pthread_mutex_unlock(&host->lock);
    return found;
}

bool host_change(struct worker *host, struct load_options *order, const char *model, const char *drafter,
                 struct http_error *fault)
{
    if (!begin_change(host, fault))
        return false;
    struct change change = {order, .error = &fault->error};
    bool found = !order || (resolve(host, model, WANT_MODEL, &order->path, change.error) &&
                            resolve(host, drafter, WANT_DRAFTER, &order->drafter_path, change.error));
    pthread_mutex_lock(&host->lock);
    host->change = found ? &change : NULL;
    pthread_cond_broadcast(&host->changed);
    while (found && !change.done)
        pthread_cond_wait(&host->changed, &host->lock);
    end_change(host);
    pthread_mutex_unlock(&host->lock);
    if (order)
        load_options_free(order);
    return change.ok;
}

bool host_cancel_change(struct worker *host)
{
    pthread_mutex_lock(&host->lock);
    bool changing = host->changing;
    host->load_cancelled = changing;
    pthread_cond_broadcast(&host->changed);
    pthread_mutex_unlock(&host->lock);
    return changing;
}

struct loaded_model *host_acquire_locked(struct worker *host, struct http_error *fault)
{
    const char *obstacle = host->draining          ? SHUTTING_DOWN
                           : host_is_loading(host) ? STILL_LOADING
                           : !host->loaded         ? "no model is loaded; POST one to /admin/load"
                                                   : NULL;
    struct loaded_model *loaded =
        !obstacle || REFUSE(fault, HTTP_UNAVAILABLE, "%s", obstacle) ? host->loaded : NULL;
    host->users += loaded != NULL;
    return loaded;
}

struct loaded_model *host_acquire(struct worker *host, struct http_error *fault)
{
    pthread_mutex_lock(&host->lock);
    struct loaded_model *loaded = host_acquire_locked(host, fault);
    pthread_mutex_unlock(&host->lock);
    return loaded;
}

void host_release(struct worker *host)
{
    pthread_mutex_lock(&host->lock);
    if (!--host->users)
        pthread_cond_broadcast(&host->changed);
    pthread_mutex_unlock(&host->lock);
}
