/* The normalizer: steps that edit the text before it is split into words, keeping each byte's mark.
 *
 * utf8proc supplies the data for Unicode's normal forms, but not the algorithm. Its own routine would lose
 * the marks, and sorts a run of combining characters in quadratic time. */
#include "text/tokenizer/internal.h"

#include <utf8proc.h>

static bool traced_append(struct traced_buffer *out, struct traced traced, sl_error *error)
{
    return string_append(&out->text, traced.text.bytes, traced.text.length, error) &&
           string_append(&out->marks, traced.marks, traced.text.length, error);
}

static bool traced_append_marked(struct traced_buffer *out, struct slice text, char mark, sl_error *error)
{
    if (!ARRAY_RESERVE(&out->marks, text.length, error))
        return false;
    memset(out->marks.items + out->marks.count, mark, text.length);
    out->marks.count += text.length;
    return string_append(&out->text, text.bytes, text.length, error);
}

/* ---- NFD, NFC, NFKD and NFKC ---- */

enum { DECOMPOSITION_LIMIT = 18 }; /* U+FDFA */

struct code_point {
    int32_t code;
    uint32_t position; /* in the cluster, to make the sort stable */
    uint8_t combining_class;
    char mark;
};

/* A starter and the combining characters that follow it. */
struct char_cluster {
    struct ARRAY_OF(struct code_point) points;
    bool compose, compatibility; /* the C and the K of NFKC */
};

static int compare_points(const void *left, const void *right)
{
    const struct code_point *a = left, *b = right;
    if (a->combining_class != b->combining_class)
        return a->combining_class - b->combining_class;
    return (a->position > b->position) - (a->position < b->position);
}

/* Sorts into canonical order. MARK_FIRST stays at the front, whichever character moves there. */
static void sort_canonically(struct code_point *points, size_t count)
{
    size_t first = 0;
    for (; first < count && points[first].mark & MARK_FIRST; first++)
        points[first].mark &= ~MARK_FIRST;
    qsort(points, count, sizeof *points, compare_points);
    while (first)
        points[--first].mark |= MARK_FIRST;
}

static bool compose_pair(struct code_point *starter, struct code_point next)
{
    int32_t pair[] = {starter->code, next.code};
    if (starter->combining_class ||
        utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1)
        return false;
    starter->code = pair[0];
    starter->mark |= next.mark;
    return true;
}

/* Sorts the combining characters and, in a composed form, joins to the starter those that it can take. */
static void reorder_and_compose(struct char_cluster *cluster)
{
    if (cluster->points.count < 2)
        return;
    struct code_point *points = cluster->points.items;
    sort_canonically(points, cluster->points.count);
    if (!cluster->compose)
        return;
    size_t kept = 1;
    for (size_t i = 1; i < cluster->points.count; i++)
        if (points[kept - 1].combining_class == points[i].combining_class || !compose_pair(points, points[i]))
            points[kept++] = points[i];
    cluster->points.count = kept;
}

static bool emit(struct char_cluster *cluster, struct traced_buffer *out, sl_error *error)
{
    for (size_t i = 0; i < cluster->points.count; i++) {
        char bytes[4];
        struct slice encoded = {bytes, utf8proc_encode_char(cluster->points.items[i].code, (uint8_t *)bytes)};
        if (!traced_append_marked(out, encoded, cluster->points.items[i].mark, error))
            return false;
    }
    cluster->points.count = 0;
    return true;
}

static bool add_character(struct char_cluster *cluster, int32_t code, char mark, struct traced_buffer *out,
                          sl_error *error)
{
    int32_t codes[DECOMPOSITION_LIMIT];
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (cluster->compatibility ? UTF8PROC_COMPAT : 0);
    utf8proc_ssize_t count = utf8proc_decompose_char(code, codes, DECOMPOSITION_LIMIT, options, NULL);
    for (utf8proc_ssize_t i = 0; i < count && i < DECOMPOSITION_LIMIT; i++) {
        struct code_point point = {.code = codes[i], .position = cluster->points.count, .mark = mark};
        point.combining_class = utf8proc_get_property(point.code)->combining_class;
        if (!point.combining_class) {
            reorder_and_compose(cluster);
            if (cluster->compose && cluster->points.count == 1 && compose_pair(cluster->points.items, point))
                continue;
            if (!emit(cluster, out, error))
                return false;
        }
        if (!ARRAY_PUSH(&cluster->points, point, error))
            return false;
    }
    return true;
}

/* The length of the run at `at` that no form changes: one inert character, or ASCII up to the character that
 * a combining one may follow. */
static size_t stable_length(struct slice text, size_t at)
{
    struct utf8_char first = unicode_at(text, at);
    if (first.code == NOT_UTF8 || first.length > 1)
        return unicode_is_inert(first.code) ? first.length : 0;
    size_t end = at + 1;
    while (end < text.length && !(text.bytes[end] & 0x80))
        end++;
    return end < text.length ? end - at - 1 : end - at;
}

static bool append_normal_form(enum normalizer_kind form, struct traced in, struct traced_buffer *out,
                               sl_error *error)
{
    struct char_cluster cluster = {.compose = form == NORMALIZE_NFC || form == NORMALIZE_NFKC,
                                   .compatibility = form == NORMALIZE_NFKD || form == NORMALIZE_NFKC};
    bool ok = true;
    for (size_t at = 0; ok && at < in.text.length;) {
        size_t stable = stable_length(in.text, at);
        if (stable) {
            reorder_and_compose(&cluster);
            ok = emit(&cluster, out, error) && traced_append(out, traced_between(in, at, at + stable), error);
            at += stable;
        } else {
            struct utf8_char next = unicode_at(in.text, at);
            ok = add_character(&cluster, next.code, in.marks[at], out, error);
            at += next.length;
        }
    }
    reorder_and_compose(&cluster);
    ok = ok && emit(&cluster, out, error);
    free(cluster.points.items);
    return ok;
}

/* ---- The chain of steps ---- */

/* Without a limit, replacements and prefixes could multiply a text at every step. NFKC alone can make one 11
 * times as long. */
enum { GROWTH_LIMIT = 16, GROWTH_ALLOWANCE = 256 };

struct normalizer_step *normalizer_add(struct normalizer *normalizer, enum normalizer_kind kind,
                                       struct slice text, sl_error *error)
{
    if (normalizer->count == NORMALIZER_STEP_LIMIT) {
        (void)FAIL_UNSUPPORTED(error, "a tokenizer with more than %d normalizers", NORMALIZER_STEP_LIMIT);
        return NULL;
    }
    struct normalizer_step *step = &normalizer->steps[normalizer->count++];
    step->kind = kind;
    return string_append(&step->text, text.bytes, text.length, error) ? step : NULL;
}

/* A replacement has the mark of the last character that it replaces, and is literal if any of them was. */
static char replacement_mark(struct traced in, struct text_range match)
{
    char mark = match.end ? in.marks[match.end - 1] : in.marks[0];
    for (size_t at = match.start; at < match.end; at++)
        mark |= in.marks[at] & MARK_LITERAL;
    return mark;
}

static bool check_growth(const struct traced_buffer *out, size_t limit, sl_error *error)
{
    return out->text.count <= limit ||
           FAIL_UNSUPPORTED(error, "a normalizer that makes text over %d times as long", GROWTH_LIMIT);
}

static bool replace(const struct normalizer_step *step, struct match_iter *iter, struct traced in,
                    size_t limit, struct traced_buffer *out, sl_error *error)
{
    if (!match_iter_start(iter, &step->matcher, in.text, error))
        return false;
    size_t done = 0;
    for (struct text_range match; match_iter_next(iter, &match, error); done = match.end) {
        if (!traced_append(out, traced_between(in, done, match.start), error) ||
            !traced_append_marked(out, slice_of_string(&step->text), replacement_mark(in, match), error) ||
            !check_growth(out, limit, error))
            return false;
    }
    return !iter->failed && traced_append(out, traced_between(in, done, in.text.length), error);
}

static bool apply_step(const struct normalizer_step *step, struct match_iter *iter, struct traced in,
                       size_t limit, struct traced_buffer *out, sl_error *error)
{
    switch (step->kind) {
    case NORMALIZE_PREPEND:
        return traced_append_marked(out, slice_of_string(&step->text), in.marks[0], error) &&
               traced_append(out, in, error);
    case NORMALIZE_REPLACE: return replace(step, iter, in, limit, out, error);
    case NORMALIZE_STRIP:
        if (step->strip_left)
            in = traced_between(in, unicode_skip_spaces(in.text, 0), in.text.length);
        if (step->strip_right)
            in.text.length = unicode_skip_spaces_back(in.text, in.text.length);
        return traced_append(out, in, error);
    default: return append_normal_form(step->kind, in, out, error);
    }
}

bool normalizer_apply(const struct normalizer *normalizer, struct normalizer_scratch *scratch,
                      struct traced *text, sl_error *error)
{
    size_t limit = GROWTH_LIMIT * text->text.length + GROWTH_ALLOWANCE;
    for (size_t i = 0; i < normalizer->count && text->text.length; i++) {
        struct traced_buffer *out = &scratch->buffers[i % 2];
        out->text.count = out->marks.count = 0;
        if (!apply_step(&normalizer->steps[i], &scratch->iter, *text, limit, out, error) ||
            !check_growth(out, limit, error))
            return false;
        *text = (struct traced){slice_of_string(&out->text), out->marks.items};
    }
    return true;
}

void normalizer_scratch_free(struct normalizer_scratch *scratch)
{
    for (size_t i = 0; i < COUNT_OF(scratch->buffers); i++) {
        free(scratch->buffers[i].text.items);
        free(scratch->buffers[i].marks.items);
    }
    match_iter_free(&scratch->iter);
}
