#include "cli/batch/jobs.h"

#include "base/file.h"
#include "base/ledger.h"
#include "sluice_batch.h"

#include <errno.h>
#include <json-c/json.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

enum { NAME_BYTES = 200 }; /* leaves room in a file name for two hashes and a suffix */
enum { JOB_BYTES = 2 * sizeof(struct job) + NAME_BYTES, JSON_DEPTH = 128 };

#define SPACES " \t\r\n"
#define ID_KEY "\"custom_id\""
#define BODY_KEY "\"body\""

/* The list */

void job_strike(struct job *job)
{
    free(job->name);
    free(job->id);
    free(job->trouble);
    job->name = job->id = job->trouble = NULL;
}

void jobs_tidy(struct jobs *jobs)
{
    size_t kept = 0;
    for (size_t i = 0; i < jobs->count; i++)
        if (jobs->items[i].name)
            jobs->items[kept++] = jobs->items[i];
    jobs->count = kept;
}

void jobs_free(struct jobs *jobs)
{
    for (size_t i = 0; i < jobs->count; i++)
        job_strike(&jobs->items[i]);
    for (size_t i = 0; i < jobs->operand_count; i++) {
        free(jobs->operands[i].source);
        free(jobs->operands[i].requests.bytes);
    }
    free(jobs->operands);
    free(jobs->items);
}

static void keep_shard(struct jobs *jobs, struct shard shard)
{
    for (size_t i = 0; shard.count && i < jobs->count; i++)
        if (i % shard.count != shard.index)
            job_strike(&jobs->items[i]);
    jobs_tidy(jobs);
}

/* Names. A later run finds a job's results by its name, so these rules must not change. */

/* The extension with its dot, or an empty string. */
static const char *file_extension(const char *path)
{
    const char *name = path_name(path), *dot = strrchr(name, '.');
    return dot && dot > name ? dot : name + strlen(name);
}

/* Whatever the words, the name stays in its folder, and in view. */
__attribute__((format(printf, 3, 4))) static bool set_name(struct job *job, sl_error *error,
                                                           const char *format, ...)
{
    char name[NAME_BYTES + 2];
    va_list values;
    va_start(values, format);
    vsnprintf(name, sizeof name, format, values);
    va_end(values);
    size_t length = strnlen(name, NAME_BYTES);
    while (length && (name[length] & 0xc0) == 0x80)
        length--;
    name[length] = '\0';
    for (char *c = name; *c; c++)
        if (*c == '/' || (unsigned char)*c < ' ' || (*c == '.' && c == name))
            *c = '_';
    free(job->name);
    return (job->name = strdup(name)) || FAIL_MEMORY(error);
}

/* Names a job after its custom_id, which may be NULL or empty, or else after its file and line. */
static bool job_name(struct job *job, const char *id, sl_error *error)
{
    if (id && *id)
        return set_name(job, error, "%s", id);
    const char *name = path_name(job->path);
    int stem = (int)(file_extension(name) - name);
    return job->line ? set_name(job, error, "%.*s-%zu", stem, name, job->line)
                     : set_name(job, error, "%.*s", stem, name);
}

bool job_mark_name(struct job *job, const char *origin, sl_error *error)
{
    char *marked;
    if (asprintf(&marked, "%s-%08x", job->name, XXH32(origin, strlen(origin), (uint32_t)job->line)) < 0)
        return FAIL_MEMORY(error);
    free(job->name);
    job->name = marked;
    return true;
}

/* The length of the folders that all their paths start with. */
static size_t common_folder(const struct job *twins, size_t count)
{
    size_t length = (size_t)(path_name(twins->path) - twins->path);
    for (size_t i = 1; i < count; i++)
        while (length && (twins->path[length - 1] != '/' || strncmp(twins->path, twins[i].path, length) != 0))
            length--;
    return length;
}

static bool name_by_path(struct job *twins, size_t count, sl_error *error)
{
    size_t common = common_folder(twins, count);
    for (struct job *job = twins; job < twins + count; job++)
        if (job->line ? !set_name(job, error, "%s-%s-%zu", job->name, job->path + common, job->line)
                      : !set_name(job, error, "%s", job->path + common))
            return false;
    return true;
}

static bool name_by_mark(struct job *twins, size_t count, sl_error *error)
{
    for (struct job *job = twins; job < twins + count; job++)
        if (!job_mark_name(job, job->path, error))
            return false;
    return true;
}

static int compare_lines(const struct job *a, const struct job *b)
{
    return (a->line > b->line) - (a->line < b->line);
}

static int by_path(const void *left, const void *right)
{
    const struct job *a = left, *b = right;
    int order = strcmp(a->path, b->path);
    return order ? order : compare_lines(a, b);
}

static int compare_origins(const struct job *a, const struct job *b)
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

static void sort(struct jobs *jobs, int (*order)(const void *, const void *))
{
    if (jobs->count)
        qsort(jobs->items, jobs->count, sizeof *jobs->items, order);
}

static bool part_twins(struct jobs *jobs, bool (*part)(struct job *, size_t, sl_error *), sl_error *error)
{
    sort(jobs, by_name);
    for (size_t first = 0, end = 0; first < jobs->count; first = end) {
        while (end < jobs->count && strcasecmp(jobs->items[first].name, jobs->items[end].name) == 0)
            end++;
        if (end - first > 1 && !part(jobs->items + first, end - first, error))
            return false;
    }
    return true;
}

static void drop_repeats(struct jobs *jobs)
{
    sort(jobs, by_name);
    for (size_t i = jobs->count; i > 1; i--)
        if (compare_origins(&jobs->items[i - 2], &jobs->items[i - 1]) == 0)
            job_strike(&jobs->items[i - 1]);
    jobs_tidy(jobs);
}

/* Drops repeated jobs, makes the remaining names unique, and sorts the jobs by path and line. */
static bool jobs_settle_names(struct jobs *jobs, sl_error *error)
{
    drop_repeats(jobs);
    bool ok = part_twins(jobs, name_by_path, error) && part_twins(jobs, name_by_mark, error);
    sort(jobs, by_path);
    return ok;
}

/* Reading */

bool job_read(struct job *job, const char *encoding, struct input *out, sl_error *error)
{
    if (!input_read_text(job->path, encoding, out, error))
        return false;
    job->hash = XXH3_64bits(out->bytes, out->length);
    return out->bytes[strspn(out->bytes, SPACES)] ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is empty; leave it out", job->path);
}

/* json-c's own limit is lower than the library's, and the schemas of tools pass it. */
json_object *job_parse(const char *json)
{
    json_tokener *parser = json ? json_tokener_new_ex(JSON_DEPTH) : NULL;
    json_object *value = parser ? json_tokener_parse_ex(parser, json, -1) : NULL;
    if (parser)
        json_tokener_free(parser);
    return value;
}

/* It takes over the job's id. `name` and `trouble` may be NULL. */
static bool add(struct jobs *jobs, struct job job, const char *name, const char *trouble, sl_error *error)
{
    if (jobs->count == jobs->capacity) {
        struct job *items = realloc(jobs->items, (2 * jobs->capacity + 16) * sizeof *items);
        if (!items) {
            free(job.id);
            return FAIL_MEMORY(error);
        }
        jobs->items = items;
        jobs->capacity = 2 * jobs->capacity + 16;
    }
    struct job *added = &jobs->items[jobs->count++];
    *added = job;
    jobs->bytes += JOB_BYTES + (job.id ? strlen(job.id) : 0) + (trouble ? strlen(trouble) : 0);
    if (trouble && !(added->trouble = strdup(trouble)))
        return FAIL_MEMORY(error);
    return job_name(added, name, error);
}

static bool add_line(struct jobs *jobs, struct job job, sl_error *error)
{
    /* A file that was joined from several may have their byte order marks. */
    if (strncmp(job.request, "\xef\xbb\xbf", 3) == 0)
        job.request += 3;
    job.request += strspn(job.request, SPACES);
    job.bytes = strlen(job.request);
    while (job.bytes && strchr(SPACES, job.request[job.bytes - 1]))
        job.bytes--;
    if (!job.bytes)
        return true;
    job.hash = XXH3_64bits(job.request, job.bytes);

    char place[sizeof(sl_error) / 2];
    snprintf(place, sizeof place, "%.400s, line %zu", job.path, job.line);
    sl_error trouble;
    job.id = sl_batch_line_id(job.request, job.bytes, place, &trouble);
    json_object *id = job_parse(job.id);
    const char *name = json_object_get_string(id);
    job.salt = name ? XXH32(name, strlen(name), 0) : (uint32_t)job.line;
    bool ok = add(jobs, job, name, job.id ? NULL : trouble.message, error);
    json_object_put(id);
    return ok;
}

static bool add_lines(struct jobs *jobs, struct job job, char *text, uint64_t room, sl_error *error)
{
    for (job.line = 1; (job.request = strsep(&text, "\n")); job.line++) {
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

/* With a prompt, other JSON Lines are a document like any. */
static bool holds_requests(const char *path, const char *text, const struct arguments *arguments)
{
    text += strspn(text, SPACES);
    size_t first_line = strcspn(text, "\n");
    if (strcasecmp(file_extension(path), ".jsonl") == 0)
        return strstr(text, ID_KEY) || (!arguments->request.prompt && !arguments->prompt_file);
    return *text == '{' && memmem(text, first_line, ID_KEY, strlen(ID_KEY)) &&
           memmem(text, first_line, BODY_KEY, strlen(BODY_KEY));
}

/* It would pass for one long document, or for many broken lines. */
static bool check_not_array(const char *path, const char *text, sl_error *error)
{
    bool array = text[strspn(text, SPACES)] == '[' && strstr(text, ID_KEY) && strstr(text, BODY_KEY);
    return !array || strncasecmp(file_extension(path), ".json", strlen(".json")) != 0 ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "%s is a JSON array of requests; write one a line, as jq -c '.[]' does", path);
}

/* It is read twice, so a pipe will not do. */
static bool check_file(struct job *job, uint64_t room, sl_error *error)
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

static bool add_file(struct jobs *jobs, const char *path, const struct arguments *arguments, uint64_t room,
                     struct console *console, sl_error *error)
{
    struct operand *operand = &jobs->operands[jobs->operand_count++];
    operand->source = realpath(path, NULL);
    struct job job = {.path = path, .source = operand->source ? operand->source : path};
    struct input text = {0};
    sl_error trouble;
    bool readable = check_file(&job, room > jobs->bytes ? room - jobs->bytes : 0, &trouble) &&
                    job_read(&job, arguments->encoding, &text, &trouble) &&
                    check_not_array(path, text.bytes, &trouble);
    if (!readable || !holds_requests(path, text.bytes, arguments)) {
        free(text.bytes);
        return add(jobs, job, NULL, readable ? NULL : trouble.message, error);
    }
    operand->requests = text;
    const sl_request *flags = &arguments->request;
    if (flags->prompt || arguments->prompt_file || flags->system || flags->raw)
        console_notice(console, "%s holds requests, which take nothing from --prompt, --system or --raw",
                       path);
    jobs->bytes += operand->requests.length;
    return add_lines(jobs, job, operand->requests.bytes, room, error);
}

/* If the results lie among the inputs, a shell pattern matches them too on the second run. */
static bool is_result(const char *path, const char *out_folder)
{
    if (!text_ends_with(path, strlen(path), OUT_SUFFIX) && !text_ends_with(path, strlen(path), META_SUFFIX))
        return false;
    char *folder = path_parent(path, &(sl_error){0});
    bool inside = folder && path_is_same_file(folder, out_folder);
    free(folder);
    return inside;
}

bool jobs_find(struct jobs *jobs, const struct arguments *arguments, uint64_t room, struct console *console,
               sl_error *error)
{
    const struct text_list *files = &arguments->files;
    if (!(jobs->operands = calloc(files->count, sizeof *jobs->operands)))
        return FAIL_MEMORY(error);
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
    if (!jobs_settle_names(jobs, error))
        return false;
    keep_shard(jobs, arguments->shard);
    return true;
}
