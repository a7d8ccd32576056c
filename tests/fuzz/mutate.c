#include "fuzz.h"

#include "base/arith.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Each ends with a space. */
static const char odd_values[] =
    "0 1 2 3 -1 7 16 31 32 33 64 255 256 257 1024 4096 65535 65536 1000000 2147483647 2147483648 4294967295 "
    "4294967296 9223372036854775807 -9223372036854775808 18446744073709551615 0.5 -0.0 1e-40 1e38 1e999 NaN "
    "null true false \"\" \"\\u0000\" \"é\\ud83d\" \"../x\" [] {} [[]] [0] [null] [\"\"] {\"\":{}} ";

static uint64_t draw(uint64_t *seed, uint64_t limit)
{
    *seed = XXH3_64bits(seed, sizeof *seed);
    return *seed % limit;
}

static bool is_in_word(char c)
{
    return isalnum((unsigned char)c) || c == '_' || c == '.' || c == '-';
}

/* A word, a string, brackets with all that is in them, or else one byte. */
static const char *end_of_value(const char *at, const char *end)
{
    size_t depth = 0;
    do {
        char first = *at++;
        if (first == '"') {
            while (at < end && *at != '"' && *at != '\n')
                at += 1 + (*at == '\\' && at + 1 < end);
            at += at < end;
        }
        while (is_in_word(first) && at < end && is_in_word(*at))
            at++;
        depth += first == '{' || first == '[' || first == '(';
        depth -= depth && (first == '}' || first == ']' || first == ')');
    } while (depth && at < end);
    return at;
}

/* One that follows a colon, a comma, an opening or a space, unless there is none near. */
static struct text_span pick_value(struct text_span text, uint64_t *seed)
{
    const char *at = text.start + draw(seed, span_length(text)), *stops = draw(seed, 2) ? ":" : ":,[({ =";
    for (const char *c = at; c + 1 < text.end && c < at + 64; c++)
        if (*c && strchr(stops, *c)) {
            at = c + 1 + (c[1] == ' ' && c + 2 < text.end);
            break;
        }
    return (struct text_span){at, end_of_value(at, text.end)};
}

/* With its key's value, if it is a key, and the comma after it. */
static struct text_span whole_member(struct text_span value, const char *end)
{
    while (value.end < end && !strchr("}])", *value.end) && value.end[-1] != ',')
        value.end = end_of_value(value.end, end);
    return value;
}

static struct text_span pick_odd_value(uint64_t *seed)
{
    struct text_span all = {odd_values, odd_values + strlen(odd_values)}, picked = all;
    for (uint64_t count = 1; all.start < all.end; count++) {
        struct text_span value = take_until(&all, ' ');
        picked = draw(seed, count) ? picked : value;
    }
    return picked;
}

size_t mutate(char *bytes, size_t size, size_t capacity, uint64_t seed)
{
    char *copy = size ? malloc(size) : NULL, byte = (char)draw(&seed, 256);
    if (!copy)
        return size;
    struct text_span text = {memcpy(copy, bytes, size), copy + size}, old = pick_value(text, &seed), new;
    switch (draw(&seed, 8)) {
    case 0: old = whole_member(old, text.end), new = (struct text_span){copy, copy}; break;
    case 1: new = whole_member(pick_value(text, &seed), text.end), old.end = old.start; break;
    case 2: new = (struct text_span){&byte, &byte + 1}, old.end = old.start + 1; break;
    case 3:
    case 4: new = pick_value(text, &seed); break;
    default: new = pick_odd_value(&seed);
    }
    size_t before = (size_t)(old.start - copy), after = (size_t)(text.end - old.end);
    if (before + span_length(new) + after <= capacity) {
        memcpy(bytes + before, new.start, span_length(new));
        memcpy(bytes + before + span_length(new), old.end, after);
        size = before + span_length(new) + after;
    }
    free(copy);
    return size;
}
