#include "text/tokenizer/vocab.h"

#include "text/tokenizer/refuse.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

bool vocab_define(struct vocab *vocab, uint64_t id, struct text_range spelling, unsigned flags,
                  sl_error *error)
{
    if (id >= VOCAB_LIMIT)
        return FAIL_DAMAGED(error, "token id %" PRIu64 " is out of range", id);
    if (spelling.end - spelling.start > UINT16_MAX || spelling.end > UINT32_MAX)
        return FAIL_DAMAGED(error, "token %" PRIu64 " is too long", id);
    while (vocab->entries.count <= id)
        if (!ARRAY_PUSH(&vocab->entries, (struct vocab_entry){0}, error))
            return false;
    if (vocab->entries.items[id].flags)
        return FAIL_DAMAGED(error, "two tokens have the id %" PRIu64, id);
    vocab->entries.items[id] = (struct vocab_entry){spelling.start, spelling.end - spelling.start, flags};
    return true;
}

static sl_token embedding_lookup(const struct vocab *vocab, struct slice spelling, struct probe *probe)
{
    *probe =
        slots_probe(&vocab->index, XXH3_64bits_withSeed(spelling.bytes, spelling.length, vocab->index.seed));
    for (uint32_t token; slots_next(&vocab->index, probe, &token);)
        if (slice_equals(vocab_spelling(vocab, token), spelling))
            return token;
    return NO_TOKEN;
}

bool vocab_index(struct vocab *vocab, sl_error *error)
{
    if (!vocab->entries.count)
        return FAIL_DAMAGED(error, "it has no tokens");
    if (!slots_create(&vocab->index, vocab->entries.count, error))
        return false;
    for (sl_token token = 0; token < (sl_token)vocab->entries.count; token++) {
        struct slice spelling = vocab_spelling(vocab, token);
        if (!vocab_is(vocab, token, TOKEN_IN_MODEL) || !spelling.length)
            continue;
        struct probe probe;
        sl_token twin = embedding_lookup(vocab, spelling, &probe);
        if (twin != NO_TOKEN)
            return FAIL_DAMAGED(error, "tokens %d and %d are both \"%.*s\"", twin, token, QUOTED(spelling));
        slots_put(&vocab->index, probe, token);
    }
    return true;
}

sl_token vocab_find(const struct vocab *vocab, struct slice spelling)
{
    struct probe probe;
    return embedding_lookup(vocab, spelling, &probe);
}

void vocab_free(struct vocab *vocab)
{
    free(vocab->text.items);
    free(vocab->entries.items);
    free(vocab->index.items);
}

uint64_t vocab_bytes(const struct vocab *vocab)
{
    return vocab->text.capacity + vocab->entries.capacity * sizeof *vocab->entries.items +
           vocab->index.count * sizeof *vocab->index.items;
}
