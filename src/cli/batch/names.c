#include "cli/batch/names.h"

#include "cli/failure.h"
#include "cli/file_name.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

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

bool job_name(struct job *job, const char *id, sl_error *error)
{
    if (id && *id)
        return set_name(job, error, "%s", id);
    const char *name = file_name(job->path);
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
    size_t length = (size_t)(file_name(twins->path) - twins->path);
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

bool jobs_settle_names(struct jobs *jobs, sl_error *error)
{
    drop_repeats(jobs);
    bool ok = part_twins(jobs, name_by_path, error) && part_twins(jobs, name_by_mark, error);
    sort(jobs, by_path);
    return ok;
}
