#include "cli/batch/records.h"

#include "cli/batch/names.h"
#include "cli/failure.h"
#include "cli/json_line.h"
#include "cli/output.h"
#include "sluice_batch.h"
#include "sluice_discovery.h"
#include "sluice_text.h"

#include <errno.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Of the pair of files. The metrics' keys are part of it. */
enum { RECORD_VERSION = 1 };

/* The last two members of a record, which a later run has no need of. */
#define TOKEN_IDS ", \"prompt_token_ids\": ["

#define HOW_TO_REPLACE "give --out another folder, or replace such results with --force"

/* Values. NULL is JSON's null. */

/* A path may be any bytes, and JSON is UTF-8. Latin-1 has a character for every byte. */
static json_object *text_value(const char *text)
{
    if (!text)
        return NULL;
    size_t length;
    sl_error ignored;
    char *decoded = sl_text_decode_as(text, strlen(text), NULL, "", &length, &ignored);
    if (!decoded)
        decoded = sl_text_decode_as(text, strlen(text), "ISO-8859-1", "", &length, &ignored);
    json_object *value = json_object_new_string(decoded ? decoded : text);
    sl_free(decoded);
    return value;
}

static json_object *hash_value(uint64_t hash)
{
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, hash);
    return json_object_new_string(digits);
}

static json_object *real_value(float number)
{
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", number);
    return json_tokener_parse(digits);
}

static json_object *sampling_value(float number)
{
    return number == SL_MODEL_DEFAULT ? NULL : real_value(number);
}

/* One that was not given is recorded as 0. */
static json_object *penalty_value(float penalty)
{
    return real_value(penalty == SL_MODEL_PENALTY ? 0 : penalty);
}

static json_object *limit_value(uint32_t limit)
{
    return limit ? json_object_new_int64(limit) : NULL;
}

static json_object *list_value(const struct text_list *list)
{
    json_object *array = json_object_new_array();
    for (size_t i = 0; array && i < list->count; i++)
        json_object_array_add(array, text_value(list->items[i]));
    return array;
}

static const char *spelled(json_object *value)
{
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
}

struct member {
    const char *key;
    json_object *value;
};

/* It takes the values over. */
static json_object *object_value(const struct member *members, size_t count)
{
    json_object *object = json_object_new_object();
    for (size_t i = 0; i < count; i++)
        if (!object || json_object_object_add(object, members[i].key, members[i].value) != 0)
            json_object_put(members[i].value);
    return object;
}

/* The settings */

/* What the model and the machine add to the flags. */
struct identity {
    uint64_t fingerprint, template, metadata, weights;
    sl_request sampling;
    const char *device;
    sl_gpu *gpu; /* or NULL; two kinds of GPU need not give the same bits */
};

static bool identify(const struct models *models, struct identity *out, sl_error *error)
{
    const sl_model *model = models->model;
    return sl_model_sampling(model, &out->sampling, error) &&
           sl_model_fingerprint(model, &out->fingerprint, error) &&
           sl_model_hash(model, SL_PART_TEMPLATE, NULL, &out->template, error) &&
           sl_model_hash(model, SL_PART_METADATA, NULL, &out->metadata, error) &&
           sl_model_hash(model, SL_PART_WEIGHTS, &models->options, &out->weights, error) &&
           (strcmp(out->device, "cuda") != 0 || (out->gpu = sl_gpu_probe(error)));
}

static json_object *sampling_in_force(const sl_request *request)
{
    const struct member members[] = {
        {"temperature", real_value(request->temperature)},
        {"top_k", json_object_new_int(request->top_k)},
        {"top_p", real_value(request->top_p)},
        {"min_p", real_value(request->min_p)},
        {"repetition_penalty", real_value(request->repetition_penalty)},
        {"repetition_window", json_object_new_int64(request->repetition_window)},
        {"presence_penalty", real_value(request->presence_penalty)},
        {"frequency_penalty", real_value(request->frequency_penalty)},
    };
    return object_value(members, sizeof members / sizeof *members);
}

/* A refusal names the first that differs, so each comes before those that would change with it. */
static json_object *make_settings(const struct arguments *arguments, const char *prompt,
                                  const struct identity *identity)
{
    const sl_request *request = &arguments->request;
    const sl_engine_options *engine = &arguments->engine;
    const struct member members[] = {
        {"model_fingerprint", hash_value(identity->fingerprint)},
        {"prompt", text_value(prompt)},
        {"system", text_value(request->system)},
        {"raw", json_object_new_boolean(request->raw)},
        {"no_thinking", json_object_new_boolean(request->no_thinking)},
        {"reasoning_effort", text_value(arguments->reasoning_effort)},
        {"max_tokens", limit_value(request->max_tokens)},
        {"temperature", sampling_value(request->temperature)},
        {"top_k", request->top_k == SL_MODEL_DEFAULT ? NULL : json_object_new_int(request->top_k)},
        {"top_p", sampling_value(request->top_p)},
        {"min_p", sampling_value(request->min_p)},
        {"repetition_penalty", sampling_value(request->repetition_penalty)},
        {"presence_penalty", penalty_value(request->presence_penalty)},
        {"frequency_penalty", penalty_value(request->frequency_penalty)},
        {"seed", json_object_new_uint64(request->seed)},
        {"stop", list_value(&arguments->stop)},
        {"context_window", limit_value(engine->context_window)},
        {"kv_bits", limit_value(engine->kv_bits ? engine->kv_bits : 16)},
        {"accept_top_k", limit_value(engine->accept_top_k ? engine->accept_top_k : 1)},
        {"sampling", sampling_in_force(&identity->sampling)},
        {"template_hash", hash_value(identity->template)},
        {"metadata_hash", hash_value(identity->metadata)},
        {"weights_hash", hash_value(identity->weights)},
        {"device", text_value(identity->device)},
        {"gpu", text_value(identity->gpu ? identity->gpu->name : NULL)},
    };
    return object_value(members, sizeof members / sizeof *members);
}

bool records_open(struct records *records, const struct arguments *arguments, const char *prompt,
                  const struct models *models, const char *device, sl_error *error)
{
    struct identity identity = {.sampling = arguments->request, .device = device};
    if (!identify(models, &identity, error))
        return false;
    *records = (struct records){arguments, .settings = make_settings(arguments, prompt, &identity)};
    sl_free(identity.gpu);
    return records->settings || FAIL_MEMORY(error);
}

void records_close(struct records *records)
{
    json_object_put(records->settings);
}

struct record_path {
    char text[PATH_MAX + NAME_MAX];
};

static struct record_path path_of(const struct records *records, const struct job *job, const char *suffix)
{
    struct record_path path;
    const char *folder = records->arguments->output;
    snprintf(path.text, sizeof path.text, "%s%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/",
             job->name, suffix);
    return path;
}

/* Reading */

/* A tool call's arguments may spell the same key, and come before it. */
static void drop_token_ids(char *record)
{
    char *last = NULL;
    for (char *found = record; (found = strstr(found, TOKEN_IDS)); found++)
        last = found;
    if (last)
        memcpy(last, "}", sizeof "}");
}

/* NULL if it is missing or damaged. The token ids are left out, since a tree of them would be large. */
static json_object *read_record(const char *path)
{
    struct input file;
    json_object *record = NULL;
    if (input_read_text(path, NULL, &file, &(sl_error){0})) {
        drop_token_ids(file.bytes);
        record = job_parse(file.bytes);
    }
    free(file.bytes);
    return record;
}

static json_object *member(json_object *object, const char *key)
{
    json_object *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return value;
}

/* It takes the value over. */
static bool has(json_object *object, const char *key, json_object *value)
{
    bool equal = json_object_equal(member(object, key), value);
    json_object_put(value);
    return equal;
}

static bool is(const char *key, const char *name)
{
    return strcmp(key, name) == 0;
}

static bool refuse_setting(json_object *record, const char *key, const char *path, sl_error *error)
{
    json_object *theirs = member(member(record, "settings"), key);
    if (is(key, "model_fingerprint") || is(key, "weights_hash"))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s was made with another model, %.200s; " HOW_TO_REPLACE, path,
                    spelled(member(record, "model")));
    if (is(key, "template_hash") || is(key, "metadata_hash"))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s was made when the model had another %s; " HOW_TO_REPLACE,
                    path, is(key, "template_hash") ? "chat template" : "tokenizer or configuration");
    if (is(key, "device"))
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "%s was made on another device; go on with --device %.20s, " HOW_TO_REPLACE, path,
                    json_object_is_type(theirs, json_type_string) ? json_object_get_string(theirs) : "NAME");
    return FAIL(error, SL_ERROR_ARGUMENT, "%s was made with another %s, %.200s; " HOW_TO_REPLACE, path, key,
                spelled(theirs));
}

/* A record that was written before a setting was added lacks it, and is judged by the rest. Its figures still
 * tell the device. */
static bool check_settings(const struct records *records, json_object *record, const char *path,
                           sl_error *error)
{
    json_object *settings = member(record, "settings"), *theirs;
    if (!member(settings, "model_fingerprint") ||
        !has(record, "version", json_object_new_int(RECORD_VERSION)))
        return FAIL(error, SL_ERROR_FORMAT, "%s is not from this version of sluice batch; " HOW_TO_REPLACE,
                    path);
    if (!member(settings, "device"))
        json_object_object_add(
            settings, "device",
            text_value(json_object_get_uint64(member(record, "gpu_budget_bytes")) ? "cuda" : "cpu"));
    json_object_object_foreach(records->settings, key, ours)
    {
        if (json_object_object_get_ex(settings, key, &theirs) && !json_object_equal(theirs, ours))
            return refuse_setting(record, key, path, error);
    }
    return true;
}

static bool has_same_text(json_object *record, const struct job *job)
{
    return has(record, "input_hash", hash_value(job->hash));
}

/* An input that has moved is known by its text, and one that was edited by its place. */
static bool is_of_another_input(json_object *record, const struct job *job)
{
    return member(record, "input_hash") && !has_same_text(record, job) &&
           !has(record, "input", text_value(job->source));
}

bool records_find(struct records *records, struct job *job, bool *finished, sl_error *error)
{
    json_object *record = read_record(path_of(records, job, META_SUFFIX).text);
    if (is_of_another_input(record, job)) {
        json_object_put(record);
        if (!job_mark_name(job, job->source, error))
            return false;
        record = read_record(path_of(records, job, META_SUFFIX).text);
    }
    bool agrees = !record || check_settings(records, record, path_of(records, job, META_SUFFIX).text, error);
    *finished = agrees && has_same_text(record, job) &&
                !has(record, "finish_reason", text_value("budget_full")) &&
                access(path_of(records, job, OUT_SUFFIX).text, F_OK) == 0;
    records->unhashed += *finished && !member(member(record, "settings"), "weights_hash");
    json_object_put(record);
    return agrees || records->arguments->force;
}

/* Writing */

/* It takes the value over. */
static void print_member(FILE *stream, const char *key, json_object *value)
{
    fprintf(stream, ", \"%s\": %s", key, spelled(value));
    json_object_put(value);
}

static void print_head(const struct records *records, const struct job *job, FILE *stream)
{
    json_line_open(stream, RECORD_VERSION);
    print_member(stream, "input", text_value(job->source));
    print_member(stream, "line", job->line ? json_object_new_uint64(job->line) : NULL);
    print_member(stream, "input_hash", hash_value(job->hash));
    print_member(stream, "model", text_value(records->arguments->model));
    print_member(stream, "settings", json_object_get(records->settings));
}

static void print_reply(const struct job *job, const sl_reply *reply, FILE *stream)
{
    json_line_count(stream, "cached_tokens", reply->result->cached_tokens);
    print_member(stream, "custom_id", job_parse(job->id));
    print_member(stream, "reasoning",
                 json_object_new_string_len(reply->reasoning, (int)reply->reasoning_length));
    print_member(stream, "tool_calls", job_parse(reply->tool_calls ? reply->tool_calls : "[]"));
}

/* An older record must never be taken for that of the new text. */
static bool forget(const char *path, sl_error *error)
{
    return unlink(path) == 0 || errno == ENOENT ||
           FAIL(error, SL_ERROR_IO, "cannot replace %s: %s; remove it", path, strerror(errno));
}

/* Other failures may be due to one job's name or size. */
static bool affects_all(int cause)
{
    return cause == ENOSPC || cause == EDQUOT || cause == EROFS || cause == EIO || cause == ENOENT ||
           cause == ESTALE;
}

bool records_save(struct records *records, const struct job *job, const sl_reply *reply, double load_seconds,
                  const sl_ceilings *ceilings, sl_error *error)
{
    struct record_path text_path = path_of(records, job, OUT_SUFFIX),
                       meta_path = path_of(records, job, META_SUFFIX);
    struct output text = {0}, meta = {0};
    bool ok = output_open(&text, text_path.text, error) && output_open(&meta, meta_path.text, error);
    if (ok) {
        fwrite(reply->text, 1, reply->text_length, text.stream);
        if (!reply->text_length || reply->text[reply->text_length - 1] != '\n')
            fputc('\n', text.stream);
        print_head(records, job, meta.stream);
        print_reply(job, reply, meta.stream);
        metrics_print_ceiling_members(ceilings, meta.stream);
        metrics_print_members(
            &(struct metrics){.seed = reply->seed, .load_seconds = load_seconds, .result = *reply->result},
            ceilings, meta.stream);
        json_line_close(meta.stream);
    }
    ok = ok && output_flush(&text, error) && output_flush(&meta, error) && forget(meta_path.text, error) &&
         output_commit(&text, error) && output_commit(&meta, error);
    records->unwritable = affects_all(text.cause) || affects_all(meta.cause);
    output_close(&meta);
    output_close(&text);
    return ok;
}
