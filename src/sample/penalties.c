#include "sample/penalties.h"

#include "base/arith.h"
#include "sample/sweep.h"

#include <string.h>

static float repetition_penalized(const struct sampling *sampling, float logit)
{
    return logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
}

/* The index at which the token is, or would be inserted. */
static size_t lower_bound(const struct token_counts *token_counts, sl_token token)
{
    size_t low = 0, high = token_counts->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (token_counts->items[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const struct token_counts *token_counts, size_t place, sl_token token)
{
    return place < token_counts->count && token_counts->items[place].token == token;
}

bool penalties_note(const struct sampling *sampling, struct token_counts *token_counts, sl_token token,
                    bool in_reply, sl_error *error)
{
    if (!penalties_are_set(sampling))
        return true;
    size_t place = lower_bound(token_counts, token);
    if (!is_at(token_counts, place, token)) {
        if (!ARRAY_RESERVE(token_counts, 1, error))
            return false;
        memmove(token_counts->items + place + 1, token_counts->items + place,
                (token_counts->count - place) * sizeof *token_counts->items);
        token_counts->count++;
        token_counts->items[place] = (struct token_count){token, 0};
    }
    if (in_reply)
        token_counts->items[place].in_reply++;
    return true;
}

static float reply_penalized(const struct sampling *sampling, float logit, uint32_t in_reply)
{
    return logit - (in_reply ? sampling->presence_penalty : 0) -
           (float)in_reply * sampling->frequency_penalty;
}

static uint32_t times_in_reply(struct penalty_history history, sl_token token)
{
    size_t place = lower_bound(history.token_counts, token);
    uint32_t times =
        is_at(history.token_counts, place, token) ? history.token_counts->items[place].in_reply : 0;
    for (size_t i = 0; i < history.depth; i++)
        times += history.tokens[history.length + i] == token;
    return times;
}

const float *penalties_apply(struct pool *pool, const struct sampling *sampling,
                             struct penalty_history history, const float *logits, uint32_t vocab_size,
                             float *out)
{
    if (!penalties_are_set(sampling))
        return logits;
    sweep_copy(pool, out, logits, vocab_size);
    uint32_t window = sampling->repetition_window;
    for (size_t i = 0; i < history.token_counts->count; i++) {
        struct token_count seen = history.token_counts->items[i];
        if ((uint32_t)seen.token >= vocab_size)
            continue;
        float logit = logits[seen.token];
        out[seen.token] =
            reply_penalized(sampling, window ? logit : repetition_penalized(sampling, logit), seen.in_reply);
    }
    /* The counts cover neither drafted tokens nor the window, so walk over those tokens themselves. */
    size_t end = history.length + history.depth, start = window ? saturating_sub(end, window) : 0;
    for (size_t i = window ? MIN(start, history.length) : history.length; i < end; i++) {
        sl_token token = history.tokens[i];
        if ((uint32_t)token < vocab_size)
            out[token] = reply_penalized(
                sampling, i < start ? logits[token] : repetition_penalized(sampling, logits[token]),
                times_in_reply(history, token));
    }
    return out;
}
