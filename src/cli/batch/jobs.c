#include "cli/batch/jobs.h"

#include "base/file.h"
#include "base/ledger.h"
#include "sluice_batch.h"

#include <errno.h>
#include <json-c/json.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

enum { NAME_BYTES = 200 }; /* leaves room in a file name for two hashes and a suffix */
enum { JOB_BYTES = 2 * sizeof(struct batch_job) + NAME_BYTES, JSON_DEPTH = 128 };

#define JSON_SPACE " \t\r\n"
#define ID_KEY "\"custom_id\""
#define BODY_KEY "\"body\""

/* The list */

void job_drop(struct batch_job *job)
{
    free(job->name);
    free(job->id);
    free(job->problem);
    job->name = job->id = job->problem = NULL;
}

void jobs_compact(struct batch_jobs *jobs)
{
    size_t kept = 0;
    for (size_t i = 0; i < jobs->count; i++)
        if (jobs->items[i].name)
            jobs->items[kept++] = jobs->items[i];
    jobs->count = kept;
}

void jobs_free(struct batch_jobs *jobs)
{
    for (size_t i = 0; i < jobs->count; i++)
        job_drop(&jobs->items[i]);
    for (size_t i = 0; i < jobs->texts.count; i++)
        free(jobs->texts.items[i]);
    free(jobs->texts.items);
    free(jobs->items);
}

static void keep_shard(struct batch_jobs *jobs, struct job_shard shard)
{
    for (size_t i = 0; shard.count && i < jobs->count; i++)
        if (i % shard.count != shard.index)
            job_drop(&jobs->items[i]);
    jobs_compact(jobs);
}

/* Names. A later run finds a job's results by its name, so these rules must not change. */

/* The extension with its dot, or an empty string. */
static const char *file_extension(const char *path)
{
    const char *name = path_name(path), *dot = strrchr(name, '.');
    return dot && dot > name ? dot : name + strlen(name);
}

/* The name is cut at a character boundary. It gets no slash, so that it stays in its folder, and no leading
 * dot, so that its files are not hidden. */
static bool set_name(struct batch_job *job, struct phrase wanted, sl_error *error)
{
    char *name = wanted.text;
    size_t length = strnlen(name, NAME_BYTES);
    while (length && (name[length] & 0xc0) == 0x80)
        length--;
    name[length] = '\0';
    for (char *c = name; *c; c++)
        if (*c == '/' || (unsigned char)*c < ' ' || (*c == '.' && c == name))
            *c = '_';
    free(job->name);
    job->name = string_format(error, "%s", name);
    return job->name != NULL;
}

/* Names a job after its custom_id, which may be NULL or empty, or else after its file and line. */
static bool job_name(struct batch_job *job, const char *id, sl_error *error)
{
    if (id && *id)
        return set_name(job, phrase("%s", id), error);
    const char *name = path_name(job->path);
    int stem = (int)(file_extension(name) - name);
    return job->line ? set_name(job, phrase("%.*s-%zu", stem, name, job->line), error)
                     : set_name(job, phrase("%.*s", stem, name), error);
}

bool job_append_hash(struct batch_job *job, const char *origin, sl_error *error)
{
    char *marked =
        string_format(error, "%s-%08x", job->name, XXH32(origin, strlen(origin), (uint32_t)job->line));
    if (!marked)
        return false;
    free(job->name);
    job->name = marked;
    return true;
}

/* The length of the folder prefix that all the paths share. */
static size_t common_folder(const struct batch_job *group, size_t count)
{
    size_t length = (size_t)(path_name(group->path) - group->path);
    for (size_t i = 1; i < count; i++)
        while (length && (group->path[length - 1] != '/' || strncmp(group->path, group[i].path, length) != 0))
            length--;
    return length;
}

static bool name_by_path(struct batch_job *group, size_t count, sl_error *error)
{
    size_t common = common_folder(group, count);
    for (struct batch_job *job = group; job < group + count; job++)
        if (job->line ? !set_name(job, phrase("%s-%s-%zu", job->name, job->path + common, job->line), error)
                      : !set_name(job, phrase("%s", job->path + common), error))
            return false;
    return true;
}

static bool name_by_hash(struct batch_job *group, size_t count, sl_error *error)
{
    for (struct batch_job *job = group; job < group + count; job++)
        if (!job_append_hash(job, job->path, error))
            return false;
    return true;
}

static int compare_lines(const struct batch_job *a, const struct batch_job *b)
{
    return (a->line > b->line) - (a->line < b->line);
}

static int by_path(const void *left, const void *right)
{
    const struct batch_job *a = left, *b = right;
    int order = strcmp(a->path, b->path);
    return order ? order : compare_lines(a, b);
}

static int compare_origins(const struct batch_job *a, const struct batch_job *b)
{
    /* Some file systems ignore letter case. */
    int order = strcasecmp(a->name, b->name);
    order = order ? order : strcmp(a->source, b->source);
    return order ? order : compare_lines(a, b);
}

static int by_name(const void *left, const void *right)
{
    int order = compare_origins(left, right);
    return order ? order : by_path(left, right);
}

static void sort_jobs(struct batch_jobs *jobs, int (*order)(const void *, const void *))
{
    if (jobs->count)
        qsort(jobs->items, jobs->count, sizeof *jobs->items, order);
}

/* Calls `rename_group` on each group of jobs that have the same name. */
static bool resolve_collisions(struct batch_jobs *jobs,
                               bool (*rename_group)(struct batch_job *, size_t, sl_error *), sl_error *error)
{
    sort_jobs(jobs, by_name);
    for (size_t first = 0, end = 0; first < jobs->count; first = end) {
        while (end < jobs->count && strcasecmp(jobs->items[first].name, jobs->items[end].name) == 0)
            end++;
        if (end - first > 1 && !rename_group(jobs->items + first, end - first, error))
            return false;
    }
    return true;
}

static void drop_repeats(struct batch_jobs *jobs)
{
    sort_jobs(jobs, by_name);
    for (size_t i = jobs->count; i > 1; i--)
        if (compare_origins(&jobs->items[i - 2], &jobs->items[i - 1]) == 0)
            job_drop(&jobs->items[i - 1]);
    jobs_compact(jobs);
}

/* Drops repeated jobs, makes the remaining names unique, and sorts the jobs by path and line. */
static bool make_names_unique(struct batch_jobs *jobs, sl_error *error)
{
    drop_repeats(jobs);
    bool ok = resolve_collisions(jobs, name_by_path, error) && resolve_collisions(jobs, name_by_hash, error);
    sort_jobs(jobs, by_path);
    return ok;
}

/* Reading */

bool job_read(struct batch_job *job, const char *encoding, struct string *out, sl_error *error)
{
    if (!input_read_text(job->path, encoding, out, error))
        return false;
    job->hash = XXH3_64bits(out->items, out->count);
    return out->items[strspn(out->items, JSON_SPACE)] ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is empty; leave it out", job->path);
}

/* The depth limit is the library's. json-c's default is too low for the schemas of some tools. */
json_object *batch_parse_json(const char *json)
{
    json_tokener *parser = json ? json_tokener_new_ex(JSON_DEPTH) : NULL;
    if (!parser)
        return NULL;
    json_object *value = json_tokener_parse_ex(parser, json, -1);
    json_tokener_free(parser);
    return value;
}

/* Takes ownership of job.id. `name` and `problem` may be NULL. */
static bool add_job(struct batch_jobs *jobs, struct batch_job job, const char *name, const char *problem,
                    sl_error *error)
{
    if (!ARRAY_PUSH(jobs, job, error)) {
        free(job.id);
        return false;
    }
    struct batch_job *added = &jobs->items[jobs->count - 1];
    jobs->bytes += JOB_BYTES + (job.id ? strlen(job.id) : 0) + (problem ? strlen(problem) : 0);
    added->problem = problem ? string_format(error, "%s", problem) : NULL;
    return (added->problem || !problem) && job_name(added, name, error);
}

static bool add_line(struct batch_jobs *jobs, struct batch_job job, sl_error *error)
{
    /* A file that was joined from several may have their byte order marks. */
    if (text_starts_with(job.request, "\xef\xbb\xbf"))
        job.request += 3;
    job.request += strspn(job.request, JSON_SPACE);
    job.bytes = strlen(job.request);
    while (job.bytes && strchr(JSON_SPACE, job.request[job.bytes - 1]))
        job.bytes--;
    if (!job.bytes)
        return true;
    job.hash = XXH3_64bits(job.request, job.bytes);

    struct phrase place = phrase("%.400s, line %zu", job.path, job.line);
    sl_error problem;
    job.id = sl_batch_line_id(job.request, job.bytes, place.text, &problem);
    json_object *id = batch_parse_json(job.id);
    const char *name = json_object_get_string(id);
    job.seed_salt = name ? XXH32(name, strlen(name), 0) : (uint32_t)job.line;
    bool ok = add_job(jobs, job, name, job.id ? NULL : problem.message, error);
    json_object_put(id);
    return ok;
}

static bool add_lines(struct batch_jobs *jobs, struct batch_job job, char *text, uint64_t room,
                      sl_error *error)
{
    for (job.line = 1; text; job.line++) {
        job.request = strsep(&text, "\n");
        if (!add_line(jobs, job, error))
            return false;
        if (jobs->bytes > room)
            return FAIL(error, SL_ERROR_BUDGET,
                        "the budget has no room to list the jobs of %s past line %zu; split it, or raise the "
                        "budget",
                        job.path, job.line);
    }
    return true;
}

/* If there is a prompt, a .jsonl file without custom_id is an ordinary document. */
static bool holds_requests(const char *path, const char *text, const struct arguments *arguments)
{
    text += strspn(text, JSON_SPACE);
    size_t first_line = strcspn(text, "\n");
    if (strcasecmp(file_extension(path), ".jsonl") == 0)
        return strstr(text, ID_KEY) || (!arguments->request.prompt && !arguments->prompt_file);
    return *text == '{' && memmem(text, first_line, ID_KEY, strlen(ID_KEY)) &&
           memmem(text, first_line, BODY_KEY, strlen(BODY_KEY));
}

/* A JSON array of requests would otherwise be taken for one long document, or for many broken lines. */
static bool check_not_array(const char *path, const char *text, sl_error *error)
{
    bool array = text[strspn(text, JSON_SPACE)] == '[' && strstr(text, ID_KEY) && strstr(text, BODY_KEY);
    return !array || strncasecmp(file_extension(path), ".json", strlen(".json")) != 0 ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "%s is a JSON array of requests; write one a line, as jq -c '.[]' does", path);
}

/* A file is read twice, to list the job and to run it, so a pipe will not do. */
static bool check_file(struct batch_job *job, uint64_t room, sl_error *error)
{
    struct stat status;
    if (stat(job->path, &status) != 0)
        return FAIL(error, SL_ERROR_IO, "cannot read %s: %s; check its name", job->path, strerror(errno));
    if (S_ISDIR(status.st_mode))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is a folder; name the files in it, as with *.txt",
                    job->path);
    if (!S_ISREG(status.st_mode))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is no regular file; save its text in one", job->path);
    job->bytes = (size_t)status.st_size;
    return job->bytes <= room / READING_COPIES ||
           FAIL(error, SL_ERROR_BUDGET,
                "%s has %s, which the budget has no room to read; split it, or raise the budget", job->path,
                size_format(job->bytes).text);
}

static bool add_file(struct batch_jobs *jobs, const char *path, const struct arguments *arguments,
                     uint64_t room, struct console *console, sl_error *error)
{
    if (!ARRAY_RESERVE(&jobs->texts, 2, error))
        return false;
    char *source = realpath(path, NULL);
    jobs->texts.items[jobs->texts.count++] = source;
    struct batch_job job = {.path = path, .source = source ? source : path};
    struct string text = {0};
    sl_error problem;
    bool readable = check_file(&job, saturating_sub(room, jobs->bytes), &problem) &&
                    job_read(&job, arguments->encoding, &text, &problem) &&
                    check_not_array(path, text.items, &problem);
    if (!readable || !holds_requests(path, text.items, arguments)) {
        free(text.items);
        return add_job(jobs, job, NULL, readable ? NULL : problem.message, error);
    }
    jobs->texts.items[jobs->texts.count++] = text.items;
    const sl_request *flags = &arguments->request;
    if (flags->prompt || arguments->prompt_file || flags->system || flags->raw)
        console_notice(console, "%s holds requests, which take nothing from --prompt, --system or --raw",
                       path);
    jobs->bytes += text.count;
    return add_lines(jobs, job, text.items, room, error);
}

/* If the results lie among the inputs, a shell pattern matches them too on the second run. */
static bool is_result(const char *path, const char *out_folder)
{
    if (!text_ends_with(path, strlen(path), OUT_SUFFIX) && !text_ends_with(path, strlen(path), META_SUFFIX))
        return false;
    return path_is_same_file(path_parent(path).text, out_folder);
}

bool jobs_find(struct batch_jobs *jobs, const struct arguments *arguments, uint64_t room,
               struct console *console, sl_error *error)
{
    const struct text_list *files = &arguments->files;
    size_t results = 0;
    for (size_t i = 0; i < files->count; i++) {
        if (is_result(files->items[i], arguments->output))
            results++;
        else if (!add_file(jobs, files->items[i], arguments, room, console, error))
            return false;
        if (console_interrupted())
            return FAIL_CANCELLED(error);
    }
    if (results == files->count)
        return FAIL(error, SL_ERROR_ARGUMENT, "every file is a result in %s; give --out another folder",
                    arguments->output);
    if (!make_names_unique(jobs, error))
        return false;
    keep_shard(jobs, arguments->shard);
    return true;
}
