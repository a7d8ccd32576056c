/* Finds the published drafter heads for a model by matching its name against heads.def. */
#include "hub/hub.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/os/os.h"

#include <ctype.h>
#include <inttypes.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

static const struct published_head heads[] = {
#define HEAD(target, mode, repo) {target, mode, repo},
#include "hub/heads.def"
#undef HEAD
};

enum { LONGEST_NAME = 256, PATIENCE_SECONDS = 4, RETRY_SECONDS = 24 * 3600 };

/* The words that may come before and after a target's name. Any other word may mean different weights, as in
 * Qwen3-4B-Base. */
#define MAKER "^((qwen|google|nvidia|liquidai|openbmb|nanbeige|meta)-)*"
#define FORMAT                                                                                               \
    "(-(gguf|mlx|ud|dwq|i1|i?q[0-9]|[0-9]bit|b?fp?(8|16|32)|mxfp4|moe|k|nl|x*[sml]|[01]|[0-9]{5}|of))*$"

/* Copies a name in lower case, with a hyphen for each character that is not a letter or a digit. */
static void normalize_name(char normalized[LONGEST_NAME], const char *name, size_t length)
{
    snprintf(normalized, LONGEST_NAME, "%.*s", (int)length, name);
    for (char *c = normalized; *c; c++)
        *c = isalnum((unsigned char)*c) ? (char)tolower((unsigned char)*c) : '-';
}

/* A model's name is its repository's if the path is in the Hugging Face cache, or else the path's last part.
 */
static void model_name(const char *path, char name[LONGEST_NAME])
{
    const char *cached = strstr(path, "/models--"), *start = cached ? strstr(cached + 9, "--") : NULL;
    if (start) {
        normalize_name(name, start + 2, strcspn(start + 2, "/"));
        return;
    }
    const char *end = path + strlen(path);
    while (end > path && end[-1] == '/')
        end--;
    for (start = end; start > path && start[-1] != '/';)
        start--;
    normalize_name(name, start, (size_t)(end - start));
}

static bool is_named(const char *name, const char *target)
{
    char normalized[LONGEST_NAME], pattern[sizeof MAKER + LONGEST_NAME + sizeof FORMAT];
    normalize_name(normalized, target, strlen(target));
    snprintf(pattern, sizeof pattern, MAKER "%s" FORMAT, normalized);
    regex_t regex;
    if (!strstr(name, normalized) || regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB) != 0)
        return false;
    bool matches = regexec(&regex, name, 0, NULL, 0) == 0;
    regfree(&regex);
    return matches;
}

const struct published_head *heads_next(const char *path, const struct published_head *after)
{
    char name[LONGEST_NAME];
    model_name(path, name);
    for (const struct published_head *head = after ? after + 1 : heads; head < heads + COUNT_OF(heads);
         head++)
        if (is_named(name, head->target))
            return head;
    return NULL;
}

#define RECORD_HEADER "sluice size 1\n"

/* A record of zero stands for a day, so that a machine with no network does not wait on every run. */
static bool recall_size(const char *path, uint64_t *size)
{
    struct string text = {0};
    struct stat status;
    size_t header = strlen(RECORD_HEADER);
    bool known = stat(path, &status) == 0 && file_read(path, 64, &text, &(sl_error){0}) &&
                 text.count > header && memcmp(text.items, RECORD_HEADER, header) == 0;
    *size = known ? strtoull(text.items + header, NULL, 10) : 0;
    free(text.items);
    return known && (*size || llabs((long long)(time(NULL) - status.st_mtime)) < RETRY_SECONDS);
}

static void record_size(const char *path, uint64_t size)
{
    char text[64], *pattern = string_format(&(sl_error){0}, "%s.XXXXXX", path);
    int length = snprintf(text, sizeof text, RECORD_HEADER "%" PRIu64 "\n", size);
    path_make_parents(path, 0700);
    if (pattern)
        file_replace(path, pattern, text, (size_t)length, 0600);
    free(pattern);
}

static bool is_in_time(void *deadline, const sl_progress *progress)
{
    (void)progress;
    return os_seconds() < *(double *)deadline;
}

uint64_t heads_size(const struct published_head *head)
{
    sl_error ignored;
    char name[LONGEST_NAME], *folder = path_user_cache(&ignored);
    normalize_name(name, head->repo, strlen(head->repo));
    char *path = folder ? string_format(&ignored, "%s/size-%s", folder, name) : NULL;
    uint64_t size = 0;
    if (path && !recall_size(path, &size)) {
        double deadline = os_seconds() + PATIENCE_SECONDS;
        sl_observer observer = {sizeof observer, &deadline, .progress = is_in_time};
        size = hub_size(head->repo, &observer);
        record_size(path, size);
    }
    free(path);
    free(folder);
    return size;
}
