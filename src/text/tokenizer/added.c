#include "text/tokenizer/added.h"

#include "base/arith.h"
#include "text/tokenizer/refuse.h"

enum {
    SPELLING_LIMIT = 1024, /* bounds the work at each byte of a text */
    ALLOCATION_OVERHEAD = 32,
};

static const struct {
    const char *open, *close;
} brackets[] = {{"<", ">"}, {"[", "]"}, {"｜", "｜"}, {"◁", "▷"}};

/* Gemma adds such tags as ordinary tokens. Its <s> is left out, since other models begin a text with that. */
static const char *const html_tags[] = {
    "a",      "b",     "bbox", "blockquote", "body",   "caption", "code", "div",   "em",
    "footer", "h1",    "h2",   "h3",         "h4",     "h5",      "h6",   "html",  "i",
    "iframe", "img",   "li",   "span",       "strong", "sub",     "sup",  "table", "tbody",
    "td",     "tfoot", "th",   "thead",      "tr",     "u",       "ul",
};

static size_t lead_length(struct slice spelling)
{
    size_t at = unicode_skip_spaces(spelling, 0);
    if (slice_starts_with(slice_between(spelling, at, spelling.length), SLICE(SPACE_MARK)))
        at += strlen(SPACE_MARK);
    return at < spelling.length ? at : 0;
}

static bool is_html(struct slice tag)
{
    struct slice name = slice_between(tag, tag.bytes[1] == '/' ? 2 : 1, tag.length - 1);
    for (size_t i = 0; tag.bytes[0] == '<' && i < COUNT_OF(html_tags); i++)
        if (slice_equals(name, slice_of(html_tags[i])))
            return true;
    return false;
}

bool added_is_markup(struct slice spelling)
{
    spelling.length = unicode_skip_spaces_back(spelling, spelling.length);
    spelling = slice_between(spelling, lead_length(spelling), spelling.length);
    for (size_t i = 0; i < COUNT_OF(brackets); i++) {
        struct slice open = slice_of(brackets[i].open), close = slice_of(brackets[i].close);
        if (spelling.length > open.length + close.length && slice_starts_with(spelling, open) &&
            slice_equals(slice_between(spelling, spelling.length - close.length, spelling.length), close))
            return !is_html(spelling);
    }
    return false;
}

bool added_insert(struct added_set *set, struct slice spelling, sl_token token, struct added_rules rules,
                  sl_error *error)
{
    if (!spelling.length)
        return true;
    if (spelling.length > SPELLING_LIMIT)
        return FAIL_UNSUPPORTED(error, "an added token of more than %d bytes", SPELLING_LIMIT);
    char *copy = ARRAY_RESERVE(&set->tokens, 1, error) ? allocate(spelling.length, 1, error) : NULL;
    if (!copy)
        return false;
    memcpy(copy, spelling.bytes, spelling.length);
    set->tokens.items[set->tokens.count++] =
        (struct added_token){copy, spelling.length, lead_length(spelling), token, rules};
    set->starts[(uint8_t)*copy] = true;
    return true;
}

static int compare_tokens(const void *left, const void *right)
{
    const struct added_token *a = left, *b = right;
    int order = memcmp(a->spelling, b->spelling, MIN(a->length, b->length));
    return order ? order : a->length != b->length ? a->length - b->length : a->token - b->token;
}

void added_finish(struct added_set *set)
{
    if (set->tokens.count)
        qsort(set->tokens.items, set->tokens.count, sizeof *set->tokens.items, compare_tokens);
}

void added_free(struct added_set *set)
{
    for (size_t i = 0; i < set->tokens.count; i++)
        free(set->tokens.items[i].spelling);
    free(set->tokens.items);
}

uint64_t added_bytes(const struct added_set *set)
{
    uint64_t bytes = set->tokens.capacity * sizeof *set->tokens.items;
    for (size_t i = 0; i < set->tokens.count; i++)
        bytes += set->tokens.items[i].length + ALLOCATION_OVERHEAD;
    return bytes;
}

/* The first of these tokens, which agree before `depth`, to have at least `byte` there. */
static const struct added_token *first_with(const struct added_token *low, const struct added_token *high,
                                            size_t depth, int byte)
{
    while (low < high) {
        const struct added_token *middle = low + (high - low) / 2;
        if (middle->length > depth && (uint8_t)middle->spelling[depth] >= byte)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The sorted tokens serve as a trie: each byte of the text narrows the range that still agrees with it. */
static const struct added_token *longest_at(const struct added_walk *walk)
{
    struct traced rest = traced_between(walk->text, walk->at, walk->text.text.length);
    if (!walk->set->starts[(uint8_t)*rest.text.bytes])
        return NULL;
    const struct added_token *low = walk->set->tokens.items, *high = low + walk->set->tokens.count,
                             *longest = NULL;
    size_t literal_end = 0;
    for (size_t depth = 0; depth < rest.text.length; depth++) {
        uint8_t byte = rest.text.bytes[depth];
        low = first_with(low, high, depth, byte);
        high = first_with(low, high, depth, byte + 1);
        if (low == high)
            break;
        if (rest.marks[depth] & MARK_LITERAL)
            literal_end = depth + 1;
        if (low->length == depth + 1 && (!low->rules.control || literal_end <= low->lead))
            longest = low;
    }
    return longest;
}

static bool touches_word(struct slice text, struct text_range range)
{
    return (range.start && unicode_is_word(unicode_before(text, range.start).code)) ||
           (range.end < text.length && unicode_is_word(unicode_at(text, range.end).code));
}

static struct text_range take_in_spaces(struct added_walk *walk, struct text_range range,
                                        struct added_rules rules)
{
    struct slice text = walk->text.text;
    if (rules.strip_left) {
        struct slice before = slice_between(text, walk->done, MAX(walk->done, range.start));
        range.start = walk->done + unicode_skip_spaces_back(before, before.length);
    }
    /* The search goes on inside stripped space, so a run of it may come here many times. */
    if (rules.strip_right)
        range.end = walk->spaces_end = unicode_skip_spaces(text, MAX(range.end, walk->spaces_end));
    return range;
}

bool added_next(struct added_walk *walk, struct traced *plain, sl_token *token)
{
    if (walk->finished)
        return false;
    size_t length = walk->text.text.length;
    while (walk->at < length) {
        const struct added_token *found = longest_at(walk);
        struct text_range range = {walk->at, walk->at + (found ? found->length : 1)};
        walk->at = range.end;
        if (!found || (found->rules.single_word && touches_word(walk->text.text, range)))
            continue;
        range = take_in_spaces(walk, range, found->rules);
        if (range.start >= range.end)
            continue;
        *plain = traced_between(walk->text, walk->done, MAX(walk->done, range.start));
        *token = found->token;
        walk->done = range.end;
        return true;
    }
    *plain = traced_between(walk->text, walk->done, length);
    *token = NO_TOKEN;
    walk->finished = true;
    return true;
}
