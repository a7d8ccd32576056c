#include "text/tokenizer/normalizer.h"

#include "text/tokenizer/refuse.h"

/* Replacements and prefixes could otherwise multiply a text without bound. NFKC alone can make one 11 times
 * as long. */
enum { GROWTH_LIMIT = 16, GROWTH_ALLOWANCE = 256 };

struct edit *normalizer_add(struct normalizer *normalizer, enum edit_kind kind, struct slice text,
                            sl_error *error)
{
    if (normalizer->count == EDIT_LIMIT) {
        (void)FAIL_UNSUPPORTED(error, "a tokenizer with more than %d normalizers", EDIT_LIMIT);
        return NULL;
    }
    struct edit *edit = &normalizer->edits[normalizer->count++];
    edit->kind = kind;
    return string_append(&edit->text, text.bytes, text.length, error) ? edit : NULL;
}

void normalizer_free(struct normalizer *normalizer)
{
    for (size_t i = 0; i < normalizer->count; i++) {
        matcher_free(&normalizer->edits[i].matcher);
        free(normalizer->edits[i].text.items);
    }
}

uint64_t normalizer_bytes(const struct normalizer *normalizer)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < normalizer->count; i++)
        bytes += matcher_bytes(&normalizer->edits[i].matcher) + normalizer->edits[i].text.capacity;
    return bytes;
}

static struct slice edit_text(const struct edit *edit)
{
    return (struct slice){edit->text.items, edit->text.count};
}

/* A replacement takes the place of the last character that it replaces, and is literal if any of them was. */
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

static bool replace(const struct edit *edit, struct search *search, struct traced in, size_t limit,
                    struct traced_buffer *out, sl_error *error)
{
    if (!search_start(search, &edit->matcher, in.text, error))
        return false;
    size_t done = 0;
    for (struct text_range match; search_next(search, &match, error); done = match.end) {
        if (!traced_append(out, traced_between(in, done, match.start), error) ||
            !traced_append_marked(out, edit_text(edit), replacement_mark(in, match), error) ||
            !check_growth(out, limit, error))
            return false;
    }
    return !search->failed && traced_append(out, traced_between(in, done, in.text.length), error);
}

static struct traced strip(const struct edit *edit, struct traced in)
{
    if (edit->strip_left)
        in = traced_between(in, unicode_skip_spaces(in.text, 0), in.text.length);
    if (edit->strip_right)
        in.text.length = unicode_skip_spaces_back(in.text, in.text.length);
    return in;
}

static bool apply(const struct edit *edit, struct search *search, struct traced in, size_t limit,
                  struct traced_buffer *out, sl_error *error)
{
    switch (edit->kind) {
    case EDIT_NORMAL_FORM: return normal_form_append(edit->form, in, out, error);
    case EDIT_PREPEND:
        return traced_append_marked(out, edit_text(edit), in.marks[0], error) &&
               traced_append(out, in, error);
    case EDIT_REPLACE: return replace(edit, search, in, limit, out, error);
    case EDIT_STRIP: break;
    }
    return traced_append(out, strip(edit, in), error);
}

bool normalizer_apply(const struct normalizer *normalizer, struct normalizer_scratch *scratch,
                      struct traced *text, sl_error *error)
{
    size_t limit = GROWTH_LIMIT * text->text.length + GROWTH_ALLOWANCE;
    for (size_t i = 0; i < normalizer->count && text->text.length; i++) {
        struct traced_buffer *out = &scratch->buffers[i % 2];
        out->text.count = out->marks.count = 0;
        if (!apply(&normalizer->edits[i], &scratch->search, *text, limit, out, error) ||
            !check_growth(out, limit, error))
            return false;
        *text = (struct traced){{out->text.items, out->text.count}, out->marks.items};
    }
    return true;
}

void normalizer_scratch_free(struct normalizer_scratch *scratch)
{
    traced_free(&scratch->buffers[0]);
    traced_free(&scratch->buffers[1]);
    search_free(&scratch->search);
}
