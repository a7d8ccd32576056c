/* Finds the published drafter heads for a model by matching its name against heads.def. */
#include "hub/hub.h"

#include "base/arith.h"

#include <ctype.h>
#include <regex.h>
#include <stdio.h>
#include <string.h>

static const struct published_head heads[] = {
#define HEAD(target, mode, repo) {target, mode, repo},
#include "hub/heads.def"
#undef HEAD
};

enum { LONGEST_NAME = 256 };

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
