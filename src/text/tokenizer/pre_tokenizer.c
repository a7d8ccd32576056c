/* The pre-tokenizer: steps that split text into words and rewrite those in the vocabulary's alphabet. BPE
 * never merges across words. Each word goes through all the steps and BPE before the next is split off, so no
 * list of words is ever held. */
#include "text/tokenizer/internal.h"

#include <stdio.h>
#include <utf8proc.h>

struct pre_step *pre_tokenizer_add(struct pre_tokenizer *pre, enum pre_step_kind kind, const char *text,
                                   sl_error *error)
{
    if (pre->count == PRE_STEP_LIMIT) {
        (void)FAIL_UNSUPPORTED(error, "a pre-tokenizer of more than %d steps", PRE_STEP_LIMIT);
        return NULL;
    }
    /* Each ByteLevel step can double the text's length. */
    if (kind == PRE_BYTE_LEVEL && pre_tokenizer_has(pre, kind)) {
        (void)FAIL_UNSUPPORTED(error, "a second ByteLevel pre-tokenizer");
        return NULL;
    }
    struct pre_step *step = &pre->steps[pre->count++];
    step->kind = kind;
    snprintf(step->text, sizeof step->text, "%s", text);
    return step;
}

bool pre_tokenizer_add_regex(struct pre_tokenizer *pre, const char *pattern, sl_error *error)
{
    struct pre_step *step = pre_tokenizer_add(pre, PRE_SPLIT, "", error);
    return step && matcher_init_regex(&step->matcher, slice_of(pattern), error);
}

bool pre_tokenizer_add_metaspace(struct pre_tokenizer *pre, const char *metaspace, const char *scheme,
                                 sl_error *error)
{
    bool first = !strcmp(scheme, "first"), never = !strcmp(scheme, "never");
    if (!first && !never && strcmp(scheme, "always") != 0)
        return FAIL_UNSUPPORTED(error, "the Metaspace prepend_scheme \"%.80s\"", scheme);
    return pre_tokenizer_add(pre, PRE_METASPACE, metaspace, error) &&
           (never || pre_tokenizer_add(pre, first ? PRE_PREFIX_FIRST : PRE_PREFIX, metaspace, error));
}

bool pre_tokenizer_has(const struct pre_tokenizer *pre, enum pre_step_kind kind)
{
    for (size_t i = 0; i < pre->count; i++)
        if (pre->steps[i].kind == kind)
            return true;
    return false;
}

struct pre_word {
    struct slice text;
    size_t first_bytes; /* how many leading bytes have MARK_FIRST */
};

static bool run_steps(struct text_encoder *encoder, size_t index, struct pre_word word, sl_error *error);

/* A split cuts its input into parts, each a match or the text between two, and joins parts into words. */
struct split_state {
    struct text_encoder *encoder;
    const struct pre_step *step;
    size_t next_step;
    struct pre_word input;
    size_t start, end; /* of the word so far */
    bool matched;      /* whether the word's last part was a match */
};

static bool emit_word(const struct split_state *s, sl_error *error)
{
    if (s->matched && s->step->behavior == SPLIT_REMOVED)
        return true;
    struct pre_word word = {slice_between(s->input.text, s->start, s->end),
                            saturating_sub(MIN(s->input.first_bytes, s->end), s->start)};
    return run_steps(s->encoder, s->next_step, word, error);
}

static bool joins_previous(enum split_behavior behavior, bool previous_matched, bool matched)
{
    switch (behavior) {
    case SPLIT_WITH_PREVIOUS: return matched && !previous_matched;
    case SPLIT_WITH_NEXT: return previous_matched && !matched;
    case SPLIT_CONTIGUOUS: return matched == previous_matched;
    default: return false;
    }
}

static bool add_part(struct split_state *s, size_t end, bool matched, sl_error *error)
{
    if (s->step->invert)
        matched = !matched;
    if (!joins_previous(s->step->behavior, s->matched, matched)) {
        if (!emit_word(s, error))
            return false;
        s->start = s->end;
    }
    s->end = end;
    s->matched = matched;
    return true;
}

static bool split(struct text_encoder *encoder, size_t index, struct pre_word word, sl_error *error)
{
    const struct pre_step *step = &encoder->tokenizer->pre_tokenizer.steps[index];
    struct match_iter *iter = &encoder->splits[index];
    if (!match_iter_start(iter, &step->matcher, word.text, error))
        return false;
    struct split_state s = {.encoder = encoder, .step = step, .next_step = index + 1, .input = word};
    for (struct text_range match; match_iter_next(iter, &match, error);)
        if ((s.end < match.start && !add_part(&s, match.start, false, error)) ||
            !add_part(&s, match.end, true, error))
            return false;
    if (iter->failed || (s.end < word.text.length && !add_part(&s, word.text.length, false, error)))
        return false;
    return emit_word(&s, error);
}

/* Runs a PRE_METASPACE or PRE_BYTE_LEVEL step. The new word is in `out`. */
static bool rewrite_word(const struct pre_step *step, struct pre_word *word, struct string *out,
                         sl_error *error)
{
    struct pre_word in = *word;
    size_t length = strlen(step->text);
    if (!ARRAY_RESERVE(out, in.text.length * MAX(length, 2), error))
        return false;
    char *at = out->items;
    for (size_t i = 0; i < in.text.length; i++) {
        if (step->kind == PRE_BYTE_LEVEL) {
            at += utf8proc_encode_char(byte_level_code(in.text.bytes[i]), (uint8_t *)at);
        } else if (in.text.bytes[i] == ' ') {
            memcpy(at, step->text, length);
            at += length;
        } else {
            *at++ = in.text.bytes[i];
        }
        if (i < in.first_bytes)
            word->first_bytes = at - out->items;
    }
    word->text = (struct slice){out->items, at - out->items};
    return true;
}

static bool prefix_word(const struct pre_step *step, struct pre_word *word, struct string *out,
                        sl_error *error)
{
    struct slice prefix = slice_of(step->text);
    if (slice_starts_with(word->text, prefix) || (step->kind == PRE_PREFIX_FIRST && !word->first_bytes))
        return true;
    if (!string_append(out, prefix.bytes, prefix.length, error) ||
        !string_append(out, word->text.bytes, word->text.length, error))
        return false;
    *word =
        (struct pre_word){slice_of_string(out), word->first_bytes ? word->first_bytes + prefix.length : 0};
    return true;
}

/* Takes a word through the steps from `index` on, and then through BPE. */
static bool run_steps(struct text_encoder *encoder, size_t index, struct pre_word word, sl_error *error)
{
    const struct tokenizer *tokenizer = encoder->tokenizer;
    if (!word.text.length)
        return true;
    for (; index < tokenizer->pre_tokenizer.count; index++) {
        const struct pre_step *step = &tokenizer->pre_tokenizer.steps[index];
        if (step->kind == PRE_SPLIT)
            return split(encoder, index, word, error);
        struct string *out = &encoder->words[index];
        out->count = 0;
        bool prefixes = step->kind == PRE_PREFIX || step->kind == PRE_PREFIX_FIRST;
        if (!(prefixes ? prefix_word(step, &word, out, error) : rewrite_word(step, &word, out, error)))
            return false;
    }
    return bpe_encode(&encoder->bpe, word.text);
}

bool pre_tokenizer_encode(struct text_encoder *encoder, struct traced text, sl_error *error)
{
    struct pre_word whole = {.text = text.text};
    while (whole.first_bytes < text.text.length && text.marks[whole.first_bytes] & MARK_FIRST)
        whole.first_bytes++;
    return run_steps(encoder, 0, whole, error);
}
