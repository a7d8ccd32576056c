#include "sample/penalties.h"

#include "base/arith.h"

#include <string.h>

static float discouraged(const struct sampling *sampling, float logit)
{
    return logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
}

/* Where the token is, or belongs. */
static size_t place_of(const struct mentions *mentions, sl_token token)
{
    size_t low = 0, high = mentions->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (mentions->items[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const struct mentions *mentions, size_t place, sl_token token)
{
    return place < mentions->count && mentions->items[place].token == token;
}

bool penalties_note(const struct sampling *sampling, struct mentions *mentions, sl_token token, bool in_reply,
                    sl_error *error)
{
    if (!penalties_are_set(sampling))
        return true;
    size_t place = place_of(mentions, token);
    if (!is_at(mentions, place, token)) {
        if (!ARRAY_RESERVE(mentions, 1, error))
            return false;
        memmove(mentions->items + place + 1, mentions->items + place,
                (mentions->count++ - place) * sizeof *mentions->items);
        mentions->items[place] = (struct mention){token, 0};
    }
    mentions->items[place].in_reply += in_reply;
    return true;
}

static float reply_penalized(const struct sampling *sampling, float logit, uint32_t in_reply)
{
    return logit - (in_reply ? sampling->presence_penalty : 0) -
           (float)in_reply * sampling->frequency_penalty;
}

static uint32_t times_in_reply(struct history history, sl_token token)
{
    size_t place = place_of(history.mentions, token);
    uint32_t times = is_at(history.mentions, place, token) ? history.mentions->items[place].in_reply : 0;
    for (size_t i = 0; i < history.depth; i++)
        times += history.tokens[history.length + i] == token;
    return times;
}

const float *penalties_apply(const struct sampling *sampling, struct history history, const float *logits,
                             uint32_t vocabulary, float *out)
{
    if (!penalties_are_set(sampling))
        return logits;
    memcpy(out, logits, vocabulary * sizeof *out);
    uint32_t window = sampling->repetition_window;
    for (size_t i = 0; i < history.mentions->count; i++) {
        struct mention mention = history.mentions->items[i];
        if ((uint32_t)mention.token >= vocabulary)
            continue;
        float logit = logits[mention.token];
        out[mention.token] =
            reply_penalized(sampling, window ? logit : discouraged(sampling, logit), mention.in_reply);
    }
    /* The guesses are not among the mentions, and the mentions do not tell what is in the window. */
    size_t end = history.length + history.depth, start = window ? saturating_sub(end, window) : 0;
    for (size_t i = window ? MIN(start, history.length) : history.length; i < end; i++) {
        sl_token token = history.tokens[i];
        if ((uint32_t)token < vocabulary)
            out[token] =
                reply_penalized(sampling, i < start ? logits[token] : discouraged(sampling, logits[token]),
                                times_in_reply(history, token));
    }
    return out;
}
