#include "text/tokenizer/normal_form.h"

#include <utf8proc.h>

enum { DECOMPOSITION_LIMIT = 18 }; /* U+FDFA */

struct point {
    int32_t code;
    uint32_t order;
    uint8_t combining_class;
    char mark;
};

/* A starter and the accents that follow it. */
struct cluster ARRAY_OF(struct point);

static int compare_points(const void *left, const void *right)
{
    const struct point *a = left, *b = right;
    if (a->combining_class != b->combining_class)
        return a->combining_class - b->combining_class;
    return (a->order > b->order) - (a->order < b->order);
}

/* The start of the text is a place: its mark stays there whichever accent comes first. */
static void sort(struct point *points, size_t count)
{
    size_t first = 0;
    for (; first < count && points[first].mark & MARK_FIRST; first++)
        points[first].mark &= ~MARK_FIRST;
    qsort(points, count, sizeof *points, compare_points);
    while (first)
        points[--first].mark |= MARK_FIRST;
}

static bool absorb(struct point *starter, struct point next)
{
    int32_t pair[] = {starter->code, next.code};
    if (starter->combining_class ||
        utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1)
        return false;
    starter->code = pair[0];
    starter->mark |= next.mark;
    return true;
}

/* Puts the accents in order and, if the form composes, gives the starter those that it can take. */
static void settle(struct cluster *cluster, enum normal_form form)
{
    if (cluster->count < 2)
        return;
    struct point *points = cluster->items;
    sort(points, cluster->count);
    if (!(form & FORM_NFC))
        return;
    size_t kept = 1;
    for (size_t i = 1; i < cluster->count; i++)
        if (points[kept - 1].combining_class == points[i].combining_class || !absorb(points, points[i]))
            points[kept++] = points[i];
    cluster->count = kept;
}

static bool flush(struct cluster *cluster, struct traced_buffer *out, sl_error *error)
{
    for (size_t i = 0; i < cluster->count; i++) {
        char bytes[4];
        struct slice encoded = {bytes, utf8proc_encode_char(cluster->items[i].code, (uint8_t *)bytes)};
        if (!traced_append_marked(out, encoded, cluster->items[i].mark, error))
            return false;
    }
    cluster->count = 0;
    return true;
}

static bool add_character(struct cluster *cluster, enum normal_form form, int32_t code, char mark,
                          struct traced_buffer *out, sl_error *error)
{
    int32_t codes[DECOMPOSITION_LIMIT];
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form & FORM_NFKD ? UTF8PROC_COMPAT : 0);
    utf8proc_ssize_t count = utf8proc_decompose_char(code, codes, DECOMPOSITION_LIMIT, options, NULL);
    for (utf8proc_ssize_t i = 0; i < count && i < DECOMPOSITION_LIMIT; i++) {
        struct point point = {codes[i], cluster->count, utf8proc_get_property(codes[i])->combining_class,
                              mark};
        if (!point.combining_class) {
            settle(cluster, form);
            if (form & FORM_NFC && cluster->count == 1 && absorb(cluster->items, point))
                continue;
            if (!flush(cluster, out, error))
                return false;
        }
        if (!ARRAY_PUSH(cluster, point, error))
            return false;
    }
    return true;
}

/* How many bytes from `at` on no form changes: an inert character, or ASCII that no accent can follow. */
static size_t stable_length(struct slice text, size_t at)
{
    struct character first = unicode_at(text, at);
    if (first.code == NOT_UTF8 || first.length > 1)
        return unicode_is_inert(first.code) ? first.length : 0;
    size_t end = at + 1;
    while (end < text.length && !(text.bytes[end] & 0x80))
        end++;
    return end - at - (end < text.length);
}

bool normal_form_append(enum normal_form form, struct traced in, struct traced_buffer *out, sl_error *error)
{
    struct cluster cluster = {0};
    bool ok = true;
    for (size_t at = 0; ok && at < in.text.length;) {
        size_t stable = stable_length(in.text, at);
        if (stable) {
            settle(&cluster, form);
            ok =
                flush(&cluster, out, error) && traced_append(out, traced_between(in, at, at + stable), error);
            at += stable;
        } else {
            struct character next = unicode_at(in.text, at);
            ok = add_character(&cluster, form, next.code, in.marks[at], out, error);
            at += next.length;
        }
    }
    settle(&cluster, form);
    ok = ok && flush(&cluster, out, error);
    free(cluster.items);
    return ok;
}
