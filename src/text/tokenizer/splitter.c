#include "text/tokenizer/splitter.h"

#include "base/arith.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/refuse.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static bool has_room(const struct splitter *splitter, enum step_kind kind, sl_error *error)
{
    if (splitter->count == STEP_LIMIT)
        return FAIL_UNSUPPORTED(error, "a pre-tokenizer of more than %d steps", STEP_LIMIT);
    /* Each one doubles the text. */
    if (kind == STEP_BYTE_LEVEL && splitter_has(splitter, kind))
        return FAIL_UNSUPPORTED(error, "a second ByteLevel pre-tokenizer");
    return true;
}

struct step *splitter_add(struct splitter *splitter, enum step_kind kind, const char *text, sl_error *error)
{
    if (!has_room(splitter, kind, error))
        return NULL;
    struct step *step = &splitter->steps[splitter->count++];
    step->kind = kind;
    snprintf(step->text, sizeof step->text, "%s", text);
    return step;
}

bool splitter_add_pattern(struct splitter *splitter, const char *pattern, sl_error *error)
{
    struct step *step = splitter_add(splitter, STEP_SPLIT, "", error);
    return step && matcher_for_pattern(&step->matcher, slice_of(pattern), error);
}

bool splitter_has(const struct splitter *splitter, enum step_kind kind)
{
    for (size_t i = 0; i < splitter->count; i++)
        if (splitter->steps[i].kind == kind)
            return true;
    return false;
}

void splitter_free(struct splitter *splitter)
{
    for (size_t i = 0; i < splitter->count; i++)
        matcher_free(&splitter->steps[i].matcher);
}

uint64_t splitter_bytes(const struct splitter *splitter)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < splitter->count; i++)
        bytes += matcher_bytes(&splitter->steps[i].matcher);
    return bytes;
}

static bool run_from(struct split_run *run, size_t index, struct word word, sl_error *error);

/* A split sees its text as parts, each a match or what lies between two, and gathers them into words. */
struct gathering {
    struct split_run *run;
    size_t index;
    struct word whole;
    size_t start, end; /* of the word so far */
    bool matched;      /* its last part */
};

static bool pass_on(const struct gathering *g, sl_error *error)
{
    if (g->matched && g->run->splitter->steps[g->index].behavior == SPLIT_REMOVED)
        return true;
    struct word word = {slice_between(g->whole.text, g->start, g->end),
                        saturating_sub(MIN(g->whole.first, g->end), g->start)};
    return run_from(g->run, g->index + 1, word, error);
}

static bool joins(enum behavior behavior, bool previous_matched, bool matched)
{
    switch (behavior) {
    case SPLIT_WITH_PREVIOUS: return matched && !previous_matched;
    case SPLIT_WITH_NEXT: return previous_matched && !matched;
    case SPLIT_CONTIGUOUS: return matched == previous_matched;
    default: return false;
    }
}

static bool gather(struct gathering *g, size_t end, bool matched, sl_error *error)
{
    const struct step *step = &g->run->splitter->steps[g->index];
    matched ^= step->invert;
    if (!joins(step->behavior, g->matched, matched)) {
        if (!pass_on(g, error))
            return false;
        g->start = g->end;
    }
    g->end = end;
    g->matched = matched;
    return true;
}

static bool split(struct split_run *run, size_t index, struct word word, sl_error *error)
{
    struct search *search = &run->searches[index];
    if (!search_start(search, &run->splitter->steps[index].matcher, word.text, error))
        return false;
    struct gathering g = {.run = run, .index = index, .whole = word};
    for (struct text_range match; search_next(search, &match, error);)
        if ((g.end < match.start && !gather(&g, match.start, false, error)) ||
            !gather(&g, match.end, true, error))
            return false;
    if (search->failed || (g.end < word.text.length && !gather(&g, word.text.length, false, error)))
        return false;
    return pass_on(&g, error);
}

/* Appends the text with its spaces marked, or in the byte-level alphabet. */
static bool respell(const struct step *step, struct slice text, struct string *out, sl_error *error)
{
    size_t mark_length = strlen(step->text);
    if (!ARRAY_RESERVE(out, text.length * MAX(mark_length, 2), error))
        return false;
    char *at = out->items + out->count;
    for (size_t i = 0; i < text.length; i++) {
        if (step->kind == STEP_BYTE_LEVEL)
            at += utf8proc_encode_char(byte_level_code(text.bytes[i]), (uint8_t *)at);
        else if (text.bytes[i] == ' ')
            at = (char *)memcpy(at, step->text, mark_length) + mark_length;
        else
            *at++ = text.bytes[i];
    }
    out->count = at - out->items;
    return true;
}

static bool respell_word(const struct step *step, struct word *word, struct string *out, sl_error *error)
{
    struct slice rest = slice_between(word->text, word->first, word->text.length);
    if (!respell(step, slice_between(word->text, 0, word->first), out, error))
        return false;
    word->first = out->count;
    if (!respell(step, rest, out, error))
        return false;
    word->text = (struct slice){out->items, out->count};
    return true;
}

static bool prefix_word(const struct step *step, struct word *word, struct string *out, sl_error *error)
{
    struct slice prefix = slice_of(step->text);
    if (slice_starts_with(word->text, prefix) || (step->kind == STEP_PREFIX_FIRST && !word->first))
        return true;
    if (!string_append(out, prefix.bytes, prefix.length, error) ||
        !string_append(out, word->text.bytes, word->text.length, error))
        return false;
    *word = (struct word){{out->items, out->count}, word->first ? word->first + prefix.length : 0};
    return true;
}

static bool run_from(struct split_run *run, size_t index, struct word word, sl_error *error)
{
    if (!word.text.length)
        return true;
    for (; index < run->splitter->count; index++) {
        const struct step *step = &run->splitter->steps[index];
        if (step->kind == STEP_SPLIT)
            return split(run, index, word, error);
        struct string *out = &run->spellings[index];
        out->count = 0;
        bool prefixes = step->kind == STEP_PREFIX || step->kind == STEP_PREFIX_FIRST;
        if (!(prefixes ? prefix_word(step, &word, out, error) : respell_word(step, &word, out, error)))
            return false;
    }
    return run->take(run->context, word.text, error);
}

bool split_run_feed(struct split_run *run, struct word text, sl_error *error)
{
    return run_from(run, 0, text, error);
}

void split_run_free(struct split_run *run)
{
    for (size_t i = 0; i < run->splitter->count; i++) {
        search_free(&run->searches[i]);
        free(run->spellings[i].items);
    }
}
