#include "cli/batch/records.h"

#include "base/file.h"
#include "cli/output.h"
#include "sluice_batch.h"
#include "sluice_discovery.h"
#include "sluice_text.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The version covers both files, including the keys that come from the metrics. */
enum { RECORD_VERSION = 1 };

/* A record ends with two lists of token ids, which start here. Resuming does not need them. */
#define TOKEN_IDS ", \"prompt_token_ids\": ["

#define HOW_TO_REPLACE "give --out another folder, or replace such results with --force"

/* Values */

/* Returns a UTF-8 copy of text that may be any bytes, such as a path, or NULL. Other bytes are read as
 * Latin-1, so that different paths stay different. */
static char *to_utf8(const char *text)
{
    size_t length;
    sl_error ignored;
    char *decoded = sl_text_decode_as(text, strlen(text), NULL, "", &length, &ignored);
    if (!decoded)
        decoded = sl_text_decode_as(text, strlen(text), "ISO-8859-1", "", &length, &ignored);
    return decoded ? decoded : strdup(text);
}

/* Writes a member, or an array item if `key` is NULL. NULL text is null. */
static void write_text(struct json_writer *json, const char *key, const char *text)
{
    char *utf8 = text ? to_utf8(text) : NULL;
    json->failed |= text && !utf8;
    if (key) {
        json_field_text(json, key, utf8);
    } else {
        json_next(json);
        json_print(json, "%s", json_nullable(utf8));
    }
    free(utf8);
}

static struct phrase hash_text(uint64_t hash)
{
    return phrase("%016" PRIx64, hash);
}

/* Writes null for a flag that was not given, and so still has the value `unset`. */
static void write_number(struct json_writer *json, const char *key, float number, float unset)
{
    json_field_number(json, key, number == unset ? NAN : number);
}

static void write_count(struct json_writer *json, const char *key, int64_t count, int64_t unset)
{
    if (count == unset)
        json_field_text(json, key, NULL);
    else
        json_field_count(json, key, (uint64_t)count);
}

/* Settings. A refusal names the first setting that differs, so each is written before those that depend on
 * it. */

static void write_flags(struct json_writer *json, const struct arguments *arguments, const char *prompt)
{
    const sl_request *request = &arguments->request;
    const sl_engine_options *engine = &arguments->engine;
    write_text(json, "prompt", prompt);
    write_text(json, "system", request->system);
    json_field_bool(json, "raw", request->raw);
    json_field_bool(json, "no_thinking", request->no_thinking);
    json_field_text(json, "reasoning_effort", arguments->reasoning_effort);
    write_count(json, "max_tokens", request->max_tokens, 0);
    write_number(json, "temperature", request->temperature, SL_MODEL_DEFAULT);
    write_count(json, "top_k", request->top_k, SL_MODEL_DEFAULT);
    write_number(json, "top_p", request->top_p, SL_MODEL_DEFAULT);
    write_number(json, "min_p", request->min_p, SL_MODEL_DEFAULT);
    write_number(json, "repetition_penalty", request->repetition_penalty, SL_MODEL_DEFAULT);
    /* These two are recorded as 0 when they are not given. */
    float presence = request->presence_penalty, frequency = request->frequency_penalty;
    json_field_number(json, "presence_penalty", presence == SL_MODEL_PENALTY ? 0 : presence);
    json_field_number(json, "frequency_penalty", frequency == SL_MODEL_PENALTY ? 0 : frequency);
    json_field_count(json, "seed", request->seed);
    json_print(json, ", 'stop': [");
    for (size_t i = 0; i < request->stop_count; i++)
        write_text(json, NULL, request->stop[i]);
    json_print(json, "]");
    write_count(json, "context_window", engine->context_window, 0);
    json_field_count(json, "kv_bits", engine->kv_bits ? engine->kv_bits : 16);
    json_field_count(json, "accept_top_k", engine->accept_top_k ? engine->accept_top_k : 1);
}

static void write_sampling(struct json_writer *json, const sl_request *in_force)
{
    json_print(json, ", 'sampling': {");
    json_field_number(json, "temperature", in_force->temperature);
    json_field_count(json, "top_k", (uint64_t)in_force->top_k);
    json_field_number(json, "top_p", in_force->top_p);
    json_field_number(json, "min_p", in_force->min_p);
    json_field_number(json, "repetition_penalty", in_force->repetition_penalty);
    json_field_count(json, "repetition_window", in_force->repetition_window);
    json_field_number(json, "presence_penalty", in_force->presence_penalty);
    json_field_number(json, "frequency_penalty", in_force->frequency_penalty);
    json_print(json, "}");
}

/* The settings are written as text and parsed back, so that they compare equal to those read from a record.
 */
bool records_open(struct records *records, const struct arguments *arguments, const char *prompt,
                  const struct models *models, const char *device, sl_error *error)
{
    const sl_model *model = models->model;
    sl_request sampling = arguments->request;
    uint64_t fingerprint, template, metadata, weights;
    if (!sl_model_sampling(model, &sampling, error) || !sl_model_fingerprint(model, &fingerprint, error) ||
        !sl_model_hash(model, SL_PART_TEMPLATE, NULL, &template, error) ||
        !sl_model_hash(model, SL_PART_METADATA, NULL, &metadata, error) ||
        !sl_model_hash(model, SL_PART_WEIGHTS, &models->options, &weights, error))
        return false;
    /* Two kinds of GPU need not give the same bits. */
    bool on_gpu = text_equals(device, "cuda");
    sl_gpu *gpu = on_gpu ? sl_gpu_probe(error) : NULL;
    if (on_gpu && !gpu)
        return false;

    struct json_writer json = {0};
    json_print(&json, "{'model_fingerprint': %s", hash_text(fingerprint).text);
    write_flags(&json, arguments, prompt);
    write_sampling(&json, &sampling);
    json_print(&json, ", 'template_hash': %s, 'metadata_hash': %s, 'weights_hash': %s",
               hash_text(template).text, hash_text(metadata).text, hash_text(weights).text);
    json_field_text(&json, "device", device);
    write_text(&json, "gpu", gpu ? gpu->name : NULL);
    json_print(&json, "}");
    *records =
        (struct records){arguments, .settings = json.failed ? NULL : batch_parse_json(json.text.items)};
    free(json.text.items);
    sl_free(gpu);
    return records->settings || FAIL_MEMORY(error);
}

void records_close(struct records *records)
{
    json_object_put(records->settings);
}

static struct path_text path_of(const struct records *records, const struct batch_job *job,
                                const char *suffix)
{
    return path_format("%s%s", path_join(records->arguments->output, job->name).text, suffix);
}

/* Reading */

/* Cuts at the last match, since a tool call's arguments, which come earlier, may have the same key. */
static void drop_token_ids(char *record)
{
    char *last = NULL;
    for (char *found = record; (found = strstr(found, TOKEN_IDS)); found++)
        last = found;
    if (last)
        memcpy(last, "}", sizeof "}");
}

/* Returns NULL if the record is missing or damaged. The token ids are left out, since a tree of them would be
 * large. */
static json_object *read_record(const char *path)
{
    struct string file;
    json_object *record = NULL;
    if (input_read_text(path, NULL, &file, &(sl_error){0})) {
        drop_token_ids(file.items);
        record = batch_parse_json(file.items);
    }
    free(file.items);
    return record;
}

static bool refuse_setting(json_object *record, const char *key, const char *path, sl_error *error)
{
    json_object *settings = json_member(record, "settings");
    if (text_equals(key, "template_hash") || text_equals(key, "metadata_hash"))
        return FAIL_USAGE(error, "%s was made when the model had another %s; " HOW_TO_REPLACE, path,
                          text_equals(key, "template_hash") ? "chat template" : "tokenizer or configuration");
    if (text_equals(key, "device"))
        return FAIL_USAGE(error, "%s was made on another device; go on with --device %.20s, " HOW_TO_REPLACE,
                          path, json_string(settings, key) ? json_string(settings, key) : "NAME");
    bool of_model = text_equals(key, "model_fingerprint") || text_equals(key, "weights_hash");
    struct json_writer theirs = {0};
    json_write_value(&theirs, of_model ? json_member(record, "model") : json_member(settings, key));
    error_set(error, SL_ERROR_ARGUMENT, "%s was made with another %s, %.200s; " HOW_TO_REPLACE, path,
              of_model ? "model" : key, theirs.failed ? "?" : theirs.text.items);
    free(theirs.text.items);
    return false;
}

/* A record from before a setting was added lacks it, and is judged by the others. If it lacks the device, its
 * metrics tell which one it was. */
static bool check_settings(const struct records *records, json_object *record, const char *path,
                           sl_error *error)
{
    json_object *settings = json_member(record, "settings"), *version = json_member(record, "version"),
                *theirs;
    if (!json_member(settings, "model_fingerprint") || !json_object_is_type(version, json_type_int) ||
        json_object_get_int(version) != RECORD_VERSION)
        return FAIL(error, SL_ERROR_FORMAT, "%s is not from this version of sluice batch; " HOW_TO_REPLACE,
                    path);
    const char *device = json_object_get_uint64(json_member(record, "gpu_budget_bytes")) ? "cuda" : "cpu";
    if (!json_member(settings, "device") &&
        !json_add(settings, "device", json_object_new_string(device), error))
        return false;
    json_object_object_foreach(records->settings, key, ours)
    {
        if (json_object_object_get_ex(settings, key, &theirs) && !json_object_equal(theirs, ours))
            return refuse_setting(record, key, path, error);
    }
    return true;
}

static bool has_same_text(json_object *record, const struct batch_job *job)
{
    return text_equals(json_string(record, "input_hash"), hash_text(job->hash).text);
}

/* An input that has moved is recognized by its text, and one that was edited by its path. */
static bool is_of_another_input(json_object *record, const struct batch_job *job)
{
    if (!json_member(record, "input_hash") || has_same_text(record, job))
        return false;
    char *source = to_utf8(job->source);
    bool same_path = source && text_equals(json_string(record, "input"), source);
    free(source);
    return !same_path;
}

bool records_find(struct records *records, struct batch_job *job, bool *finished, sl_error *error)
{
    json_object *record = read_record(path_of(records, job, META_SUFFIX).text);
    if (is_of_another_input(record, job)) {
        json_object_put(record);
        if (!job_append_hash(job, job->source, error))
            return false;
        record = read_record(path_of(records, job, META_SUFFIX).text);
    }
    bool agrees = !record || check_settings(records, record, path_of(records, job, META_SUFFIX).text, error);
    *finished = agrees && has_same_text(record, job) &&
                !text_equals(json_string(record, "finish_reason"), "budget_full") &&
                file_exists(path_of(records, job, OUT_SUFFIX).text);
    if (*finished && !json_member(json_member(record, "settings"), "weights_hash"))
        records->unhashed++;
    json_object_put(record);
    return agrees || records->arguments->force;
}

/* Writing */

/* Returns false if memory ran out. */
static bool write_record(const struct records *records, const struct batch_job *job, const sl_reply *reply,
                         double load_seconds, const sl_ceilings *ceilings, FILE *stream)
{
    struct json_writer *json = &(struct json_writer){.stream = stream};
    json_object *id = batch_parse_json(job->id),
                *calls = batch_parse_json(reply->tool_calls ? reply->tool_calls : "[]");
    json_print(json, "{'version': %zu", (size_t)RECORD_VERSION);
    write_text(json, "input", job->source);
    write_count(json, "line", (int64_t)job->line, 0);
    json_field_text(json, "input_hash", hash_text(job->hash).text);
    write_text(json, "model", records->arguments->model);
    json_field_value(json, "settings", records->settings);
    json_field_count(json, "cached_tokens", reply->result->cached_tokens);
    json_field_value(json, "custom_id", id);
    json_print(json, ", 'reasoning': %.*s", (int)reply->reasoning_length, reply->reasoning);
    json_field_value(json, "tool_calls", calls);
    metrics_write_ceilings(json, ceilings);
    metrics_write_fields(
        json, &(struct metrics){.seed = reply->seed, .load_seconds = load_seconds, .result = *reply->result},
        ceilings);
    json_print(json, "}\n");
    json_object_put(id);
    json_object_put(calls);
    return !json->failed;
}

/* The old record goes before the text is replaced, so that a crash never pairs it with the new text. */
static bool remove_old_record(const char *path, sl_error *error)
{
    return unlink(path) == 0 || errno == ENOENT ||
           FAIL(error, SL_ERROR_IO, "cannot replace %s: %s; remove it", path, strerror(errno));
}

/* Whether every other job would fail too. Other errors may be due to one job's name or size. */
static bool affects_all(int cause)
{
    return cause == ENOSPC || cause == EDQUOT || cause == EROFS || cause == EIO || cause == ENOENT ||
           cause == ESTALE;
}

bool records_save(struct records *records, const struct batch_job *job, const sl_reply *reply,
                  double load_seconds, const sl_ceilings *ceilings, sl_error *error)
{
    struct path_text text_path = path_of(records, job, OUT_SUFFIX),
                     meta_path = path_of(records, job, META_SUFFIX);
    struct output text = {0}, meta = {0};
    bool ok = output_open(&text, text_path.text, error) && output_open(&meta, meta_path.text, error);
    if (ok) {
        fwrite(reply->text, 1, reply->text_length, text.stream);
        if (!reply->text_length || reply->text[reply->text_length - 1] != '\n')
            fputc('\n', text.stream);
        ok = write_record(records, job, reply, load_seconds, ceilings, meta.stream) || FAIL_MEMORY(error);
    }
    ok = ok && output_flush(&text, error) && output_flush(&meta, error) &&
         remove_old_record(meta_path.text, error) && output_commit(&text, error) &&
         output_commit(&meta, error);
    records->unwritable = affects_all(text.cause) || affects_all(meta.cause);
    output_close(&meta);
    output_close(&text);
    return ok;
}
