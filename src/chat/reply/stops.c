#include "chat/reply/stops.h"

#include "base/arith.h"

#include <string.h>

const char *stops_search(const char *const *stops, size_t count, const struct string *text, size_t *start)
{
    const char *found = NULL;
    size_t from = *start, end = text->count;
    *start = end;
    for (size_t at = from; count && at < end; at++)
        for (size_t i = 0; i < count; i++) {
            if (*stops[i] != text->items[at])
                continue;
            size_t length = strlen(stops[i]), left = end - at;
            if (memcmp(text->items + at, stops[i], MIN(length, left)) != 0)
                continue;
            if (length <= left) {
                found = stops[i];
                *start = at;
                end = at + length - 1; /* only one that ends sooner can replace it */
            } else if (!found) {
                *start = MIN(*start, at);
            }
        }
    return found;
}
