/* Repetition is penalised as in transformers, over all the text; presence and frequency as in OpenAI's API,
 * over the reply. */
#include "engine/sampler.h"

#include <string.h>

static float discouraged(const struct sampling *sampling, float logit)
{
    return logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
}

const float *penalties_apply(const struct sampling *sampling, struct history history, const float *logits,
                             uint32_t vocabulary, float *out)
{
    if (sampling->repetition_penalty == 1 && sampling->presence_penalty == 0 &&
        sampling->frequency_penalty == 0)
        return logits;
    memcpy(out, logits, vocabulary * sizeof *out);
    /* These two count once however often a token comes, since each time starts from the model's logit. */
    for (size_t i = 0; i < history.length; i++) {
        uint32_t token = (uint32_t)history.text[i];
        if (token < vocabulary)
            out[token] = discouraged(sampling, logits[token]) -
                         (i < history.prompt_length ? 0 : sampling->presence_penalty);
    }
    for (size_t i = history.prompt_length; i < history.length; i++)
        if ((uint32_t)history.text[i] < vocabulary)
            out[history.text[i]] -= sampling->frequency_penalty;
    return out;
}
