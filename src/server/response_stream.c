/* The connection's side of a request for a reply, from its JSON to its last byte: it makes the prompt,
 * submits the task, collects what the worker generates, and has the protocol write that, whole or as events.
 */
#include "base/os/os.h"
#include "server/handle.h"
#include "server/server.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { TEMPLATE_BYTES = 512 * KIB }; /* for a chat template's own syntax tree and text */

static const double HANGUP_CHECK_SECONDS = 0.1;

struct response_stream {
    struct http_request *http;
    struct loaded_model *model;
    struct api_request api;
    struct api_response response;
    struct request_handle handle;
    sl_result result; /* the response's */

    size_t progress_sent, bytes_sent; /* the second counts within the HTTP request's `reply` */
    double written_at;
    bool over;
};

/* From JSON to a prompt */

static bool hold_for_tool(void *http, uint64_t bytes)
{
    return http_request_hold(http, bytes);
}

static void warn(void *log, const char *line)
{
    log_note(log, "%s", line);
}

/* Apart from its tools, a conversation takes no more memory than the JSON that it is read from. */
static bool read_request(struct response_stream *stream)
{
    struct http_request *http = stream->http;
    uint64_t json_bytes = http->held;
    if (!http_request_hold(http, json_bytes))
        return false;
    http->protocol->read(&stream->api);
    http_request_release(http, json_bytes);
    return !stream->api.fields.failed;
}

/* A template's needs cannot be known, so one that runs out of room gets half as much again, for as long as
 * the request memory lasts. */
static bool prepare_task(struct response_stream *stream, uint64_t estimate)
{
    struct http_request *http = stream->http;
    struct task *task = &stream->handle.task;
    for (uint64_t more = estimate + TEMPLATE_BYTES; http_request_hold(http, more);
         more = task->conversation.room / 2) {
        task->conversation.room += more;
        if (task_prepare(task, stream->model->session, &http->failure.error))
            return true;
        if (http->failure.error.status != SL_ERROR_BUDGET)
            break;
    }
    return false;
}

static bool make_prompt(struct response_stream *stream)
{
    struct http_request *http = stream->http;
    struct task *task = &stream->handle.task;
    task_take_request(task, &stream->api, stream->model->load.thinking, stream->model->load.effort);
    stream->handle.keeps_logprobs = !stream->api.streams || http->protocol->repeats_logprobs;
    handle_init(&stream->handle);
    struct task_memory estimate = task_estimate(task, stream->model->files);
    uint64_t before = http->held;
    bool ok = http_request_hold(http, estimate.objects) && prepare_task(stream, estimate.text);
    http_request_release(http, http->held - before);
    return ok && http_request_hold(http, sizeof *stream + task_prepared_bytes(task));
}

/* Acquires the model and makes the prompt. Even if that fails, the HTTP request may have a stream to free. */
static bool open_stream(struct http_request *http)
{
    sl_server *server = http->server;
    if (!http->json)
        return FAIL(&http->failure.error, SL_ERROR_ARGUMENT, "the request has no body; send a JSON object");
    struct response_stream *stream = allocate(1, sizeof *stream, &http->failure.error);
    if (!stream)
        return false;
    http->stream = stream;
    stream->http = http;
    stream->model = switching_acquire(http, json_string(http->json, "model"));
    if (!stream->model)
        return false;
    stream->api = (struct api_request){.fields.error = &http->failure.error,
                                       .body = http->json,
                                       .warn = warn,
                                       .log = &server->log,
                                       .hold = hold_for_tool,
                                       .payer = http,
                                       .top_logprobs = -1,
                                       .params = SL_REQUEST_INIT};
    stream->handle =
        (struct request_handle){.worker = &server->worker, .account = &http->held, .api = &stream->api};
    pthread_mutex_lock(&server->preparing);
    bool ok = read_request(stream) && make_prompt(stream);
    pthread_mutex_unlock(&server->preparing);
    stream->response = (struct api_response){.request = &stream->api,
                                             .model = stream->model->load.name,
                                             .tokenizer = stream->model->info.tokenizer,
                                             .prompt_count = stream->handle.task.generation.prompt.count,
                                             .created = (size_t)time(NULL),
                                             .out = &http->reply};
    snprintf(stream->response.id, sizeof stream->response.id, "%016" PRIx64, os_random());
    return ok;
}

void response_stream_finish(struct response_stream *stream)
{
    handle_close(&stream->handle);
    api_request_free(&stream->api);
    transcript_free(&stream->response.transcript);
    free(stream->response.logprobs.items);
}

void response_stream_free(struct response_stream *stream)
{
    if (stream && stream->model)
        worker_release(stream->handle.worker, stream->handle.from_weights);
    free(stream);
}

/* Following the reply */

static bool submit(struct response_stream *stream)
{
    struct http_request *http = stream->http;
    const struct task *task = &stream->handle.task;
    if (task->generation.prompt.count > stream->model->info.prompt_limit) {
        http->protocol->refuse_length(task->generation.prompt.count, stream->model->info.prompt_limit,
                                      &http->failure.error);
        return false;
    }
    return session_check(stream->model->session, task, &http->failure.error) &&
           handle_submit(&stream->handle, &http->failure);
}

static void log_reply(struct http_request *http, const sl_result *r, size_t fork)
{
    struct phrase differs = phrase(", differs from an earlier text after %zu", fork);
    log_note(&http->server->log, "%s: %zu prompt tokens (%zu cached%s) in %.2f s, %zu generated in %.2f s",
             http->path, r->prompt_count, r->cached_tokens, fork ? differs.text : "", r->prefill_seconds,
             r->count, r->decode_seconds);
}

/* A reply that the budget cut short is sent with a warning. Any other failure is an error. */
static bool conclude(struct response_stream *stream)
{
    struct http_request *http = stream->http;
    const struct generation *g = &stream->handle.task.generation;
    sl_finish finish = g->result.finish;
    if (finish == SL_FINISH_BUDGET_FULL) {
        json_next(&stream->api.warnings);
        json_print(&stream->api.warnings, "%s", g->error.message);
        log_note(&http->server->log, "%s: %s", http->path, g->error.message);
    } else if (g->failed) {
        http->failure = (struct http_error){HTTP_FAILED, g->error};
        return false;
    }
    if (finish == SL_FINISH_CANCELLED)
        return REFUSE(&http->failure, HTTP_UNAVAILABLE,
                      "the server shut down before the reply was finished; try again when it is back");
    stream->result = g->result;
    if (stream->api.prefill_only) {
        stream->result.finish = SL_FINISH_MAX_TOKENS;
        stream->result.count = 0;
    }
    stream->response.logits_hash = stream->handle.logits_hash;
    api_response_finish(&stream->response, &stream->result, &g->parser);
    log_reply(http, &stream->result, g->fork);
    return true;
}

/* Collects a slice of the reply. After the last, the response has its result. */
static bool collect(struct response_stream *stream)
{
    struct http_request *http = stream->http;
    bool done = false;
    double seconds = MIN(HANGUP_CHECK_SECONDS, http->server->options.heartbeat_seconds);
    if (!http_request_check_client(http) ||
        !handle_collect(&stream->handle, seconds, &stream->response, &done, &http->failure))
        return false;
    return !done || conclude(stream);
}

/* Server-sent events */

/* Progress is an SSE comment, which fits into any protocol's stream. */
static void write_progress(struct response_stream *stream)
{
    size_t progress = stream->handle.progress, prompt = stream->response.prompt_count;
    if (progress == stream->progress_sent)
        return;
    stream->progress_sent = progress;
    json_print(stream->response.out, ": {'prompt_tokens':%zu,'read':%zu,'generated':%zu}\n\n", prompt,
               MIN(progress, prompt), (size_t)saturating_sub(progress, prompt));
}

static void write_failure(struct response_stream *stream)
{
    struct http_request *http = stream->http;
    log_note(&http->server->log, "%s: %s", http->path, http->failure.error.message);
    struct api_error error = http_request_api_error(http);
    http->protocol->fail(&stream->response, &error);
    stream->over = true;
}

static void write_events(struct response_stream *stream)
{
    const struct http_request *http = stream->http;
    struct api_response *res = &stream->response;
    if (!collect(stream)) {
        write_failure(stream);
        return;
    }
    if (stream->api.streams_progress)
        write_progress(stream);
    api_response_write_deltas(res, http->protocol);
    stream->over = res->result != NULL;
    /* While the parser holds text back, its log probabilities go out with a heartbeat. */
    bool logprobs_due = !stream->handle.keeps_logprobs && res->logprobs.count >= SLICE_LOGPROBS;
    bool silent =
        !res->out->text.count && os_seconds() - stream->written_at >= http->server->options.heartbeat_seconds;
    if (stream->over || logprobs_due || silent)
        http->protocol->write_status(res);
}

size_t response_stream_read(struct response_stream *stream, char *out, size_t size, bool *over)
{
    struct json_writer *events = stream->response.out;
    while (stream->bytes_sent == events->text.count && !stream->over && !events->failed) {
        stream->bytes_sent = events->text.count = 0;
        write_events(stream);
    }
    size_t count = events->failed ? 0 : MIN(size, events->text.count - stream->bytes_sent);
    memcpy(out, events->text.items + stream->bytes_sent, count);
    stream->bytes_sent += count;
    stream->written_at = os_seconds();
    *over = stream->over;
    return count;
}

/* The routes */

/* The request is checked in full before the first byte, and the first event does not wait for the engine. */
bool route_generate(struct http_request *http)
{
    if (!open_stream(http))
        return false;
    struct response_stream *stream = http->stream;
    bool ok = submit(stream);
    bool fails_in_stream =
        !ok && http->protocol->refuses_length_in_stream && http->failure.error.status == SL_ERROR_CONTEXT;
    http->streams = stream->api.streams && (ok || fails_in_stream);
    if (http->streams) {
        http->protocol->begin(&stream->response);
        if (!ok)
            write_failure(stream);
        return true;
    }
    while (ok && !stream->response.result)
        ok = collect(stream);
    if (ok)
        http->protocol->write_reply(&stream->response);
    return ok;
}

bool route_count_tokens(struct http_request *http)
{
    if (!open_stream(http))
        return false;
    json_print(&http->reply, "{'input_tokens':%zu}", http->stream->response.prompt_count);
    return true;
}
