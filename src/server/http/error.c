#include "server/http/error.h"

#include "base/arith.h"

#include <string.h>

/* What may stand before a path. */
#define OPENERS " '\"("

static bool is_route(const char *word)
{
    static const char *const starts[] = {"/v1/", "/admin/", "/web/", "/text/decode", "/health"};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (strncmp(word, starts[i], strlen(starts[i])) == 0)
            return true;
    return false;
}

/* A word with one slash inside it is a repository, a unit or a media type, unless it names a model's file. */
static bool is_path(const char *word, size_t length)
{
    const char *slash = memchr(word, '/', length);
    if (!slash || is_route(word))
        return false;
    size_t rest = length - (size_t)(slash + 1 - word);
    return strchr("/.~", *word) || memchr(slash + 1, '/', rest) ||
           memmem(slash + 1, rest, ".gguf", strlen(".gguf")) ||
           memmem(slash + 1, rest, ".safetensors", strlen(".safetensors"));
}

/* A folder's name may hold spaces, so a path runs to the last slash of its clause that has a name after it.
 */
static const char *last_name(const char *path)
{
    const char *name = path;
    for (const char *c = path; *c && !(strchr(":;", *c) && c[1] == ' '); c++)
        if (*c == '/' && !strchr("/ :;", c[1]))
            name = c + 1;
    return name;
}

void redact_paths(char *message)
{
    char *word = message + strspn(message, OPENERS);
    while (*word) {
        if (is_path(word, strcspn(word, OPENERS))) {
            const char *name = last_name(word);
            memmove(word, name, strlen(name) + 1);
        }
        word += strcspn(word, OPENERS);
        word += strspn(word, OPENERS);
    }
}
