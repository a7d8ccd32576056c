#include "text/tokenizer/bpe.h"

#include "text/tokenizer/refuse.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>
#include <xxhash.h>

enum { NO_SYMBOL = -1 };

/* A token of the word so far, in a doubly linked list. One that was merged away has NO_TOKEN. */
struct symbol {
    sl_token token;
    int32_t previous, next;
};

/* What a pair makes: NO_TOKEN if nothing. Lower ranks go first. */
struct join {
    sl_token result;
    uint32_t rank;
};

static struct join find_merge(const struct bpe *bpe, sl_token left, sl_token right, struct probe *probe)
{
    uint64_t key = (uint64_t)left << 32 | (uint32_t)right;
    *probe = slots_probe(&bpe->index, XXH3_64bits_withSeed(&key, sizeof key, bpe->index.seed));
    for (uint32_t rank; slots_next(&bpe->index, probe, &rank);) {
        const struct merge *merge = &bpe->merges.items[rank];
        if (merge->left == left && merge->right == right)
            return (struct join){merge->result, rank};
    }
    return (struct join){NO_TOKEN, 0};
}

bool bpe_reserve_merges(struct bpe *bpe, size_t count, sl_error *error)
{
    if (count > SLOTS_LIMIT)
        return FAIL_UNSUPPORTED(error, "a tokenizer with more than %d merges", SLOTS_LIMIT);
    return ARRAY_RESERVE(&bpe->merges, count, error) && slots_create(&bpe->index, count, error);
}

bool bpe_add_merge(struct bpe *bpe, struct slice pair, size_t middle, sl_error *error)
{
    struct slice left = slice_between(pair, 0, middle), right = slice_between(pair, middle, pair.length);
    struct merge merge = {vocab_find(bpe->vocab, left), vocab_find(bpe->vocab, right),
                          vocab_find(bpe->vocab, pair)};
    if (merge.left == NO_TOKEN || merge.right == NO_TOKEN || merge.result == NO_TOKEN)
        return FAIL_DAMAGED(error, "the merge of \"%.*s\" and \"%.*s\" needs a token that is missing",
                            QUOTED(left), QUOTED(right));
    if (vocab_is(bpe->vocab, merge.result, TOKEN_CONTROL))
        return true;

    /* Of two merges of one pair, the later counts. */
    struct probe probe;
    struct join twin = find_merge(bpe, merge.left, merge.right, &probe);
    if (twin.result == NO_TOKEN) {
        slots_put(&bpe->index, probe, bpe->merges.count);
    } else {
        bpe->merges.items[twin.rank].left = NO_TOKEN;
        slots_replace(&bpe->index, probe, bpe->merges.count);
    }
    return ARRAY_PUSH(&bpe->merges, merge, error);
}

bool bpe_add_merge_line(struct bpe *bpe, char *line, size_t length, sl_error *error)
{
    const char *space = length ? memchr(line + 1, ' ', length - 1) : NULL;
    if (!space) {
        struct slice text = {line, length};
        return FAIL_DAMAGED(error, "the merge \"%.*s\" is not a pair", QUOTED(text));
    }
    size_t middle = space - line;
    memmove(line + 1, line, middle);
    return bpe_add_merge(bpe, (struct slice){line + 1, length - 1}, middle, error);
}

static sl_token find_ordinary(const struct vocab *vocab, struct slice spelling)
{
    sl_token token = vocab_find(vocab, spelling);
    return vocab_is(vocab, token, TOKEN_CONTROL) ? NO_TOKEN : token;
}

void bpe_finish(struct bpe *bpe)
{
    char text[8];
    for (int32_t code = 0; code < BYTE_LEVEL_CODES; code++)
        bpe->characters[code] =
            find_ordinary(bpe->vocab, (struct slice){text, utf8proc_encode_char(code, (uint8_t *)text)});
    for (unsigned byte = 0; byte < 256; byte++) {
        snprintf(text, sizeof text, "<0x%02X>", byte);
        bpe->bytes[byte] = bpe->byte_fallback ? vocab_find(bpe->vocab, slice_of(text)) : NO_TOKEN;
    }
    for (size_t token = 0; token < bpe->vocab->entries.count; token++) {
        struct slice spelling = vocab_spelling(bpe->vocab, token);
        const uint8_t *bytes = (const uint8_t *)spelling.bytes;
        for (size_t i = 1; i < spelling.length; i++)
            bpe->neighbours[bytes[i - 1]][bytes[i] / 8] |= 1 << bytes[i] % 8;
    }
}

void bpe_free(struct bpe *bpe)
{
    free(bpe->merges.items);
    free(bpe->index.items);
    free(bpe->scores);
}

uint64_t bpe_bytes(const struct bpe *bpe)
{
    return bpe->merges.capacity * sizeof *bpe->merges.items + bpe->index.count * sizeof *bpe->index.items +
           (bpe->scores ? bpe->vocab->entries.count * sizeof *bpe->scores : 0);
}

/* The queue is a binary heap of rank and position in one number, least first. */
static bool queue_push(struct bpe_scratch *scratch, uint64_t item, sl_error *error)
{
    if (!ARRAY_RESERVE(&scratch->queue, 1, error))
        return false;
    uint64_t *heap = scratch->queue.items;
    size_t at = scratch->queue.count++;
    for (; at && heap[(at - 1) / 2] > item; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = item;
    return true;
}

static uint64_t queue_pop(struct bpe_scratch *scratch)
{
    uint64_t *heap = scratch->queue.items;
    size_t count = --scratch->queue.count, at = 0;
    uint64_t least = heap[0], moved = heap[count];
    for (size_t child = 1; child < count; child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= moved)
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = moved;
    return least;
}

/* Higher scores give lower ranks. */
static uint32_t score_rank(float score)
{
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return score < 0 ? bits : INT32_MAX - (bits & INT32_MAX);
}

/* What the symbol at `at` makes with the next one. */
static bool find_join(const struct bpe *bpe, struct bpe_scratch *scratch, int32_t at, struct join *join,
                      sl_error *error)
{
    const struct symbol *symbols = scratch->symbols.items;
    *join = (struct join){NO_TOKEN, 0};
    if (at == NO_SYMBOL || symbols[at].token == NO_TOKEN || symbols[at].next == NO_SYMBOL)
        return true;
    sl_token left = symbols[at].token, right = symbols[symbols[at].next].token;
    if (!bpe->scores) {
        struct probe probe;
        *join = find_merge(bpe, left, right, &probe);
        return true;
    }
    struct slice first = vocab_spelling(bpe->vocab, left), second = vocab_spelling(bpe->vocab, right);
    struct string *pair = &scratch->pair;
    pair->count = 0;
    if (!string_append(pair, first.bytes, first.length, error) ||
        !string_append(pair, second.bytes, second.length, error))
        return false;
    join->result = find_ordinary(bpe->vocab, (struct slice){pair->items, pair->count});
    if (join->result != NO_TOKEN)
        join->rank = score_rank(bpe->scores[join->result]);
    return true;
}

static bool offer(const struct bpe *bpe, struct bpe_scratch *scratch, int32_t at, sl_error *error)
{
    struct join join;
    return find_join(bpe, scratch, at, &join, error) &&
           (join.result == NO_TOKEN || queue_push(scratch, (uint64_t)join.rank << 32 | at, error));
}

static bool join_best(const struct bpe *bpe, struct bpe_scratch *scratch, sl_error *error)
{
    uint64_t best = queue_pop(scratch);
    int32_t at = best & INT32_MAX;
    struct join join;
    if (!find_join(bpe, scratch, at, &join, error))
        return false;
    /* Either symbol may have changed since the pair was queued. */
    if (join.result == NO_TOKEN || join.rank != best >> 32)
        return true;
    struct symbol *symbols = scratch->symbols.items, *left = &symbols[at], *right = &symbols[left->next];
    left->token = join.result;
    left->next = right->next;
    right->token = NO_TOKEN;
    if (left->next != NO_SYMBOL)
        symbols[left->next].previous = at;
    return offer(bpe, scratch, left->previous, error) && offer(bpe, scratch, at, error);
}

/* Merges the symbols and moves what is left of them to `out`. */
static bool drain(const struct bpe *bpe, struct bpe_scratch *scratch, struct tokens *out, sl_error *error)
{
    if (!scratch->symbols.count)
        return true;
    for (size_t at = 0; at + 1 < scratch->symbols.count; at++)
        if (!offer(bpe, scratch, at, error))
            return false;
    while (scratch->queue.count)
        if (!join_best(bpe, scratch, error))
            return false;
    for (int32_t at = 0; at != NO_SYMBOL; at = scratch->symbols.items[at].next)
        if (!ARRAY_PUSH(out, scratch->symbols.items[at].token, error))
            return false;
    scratch->symbols.count = 0;
    return true;
}

static bool add_symbol(struct bpe_scratch *scratch, sl_token token, sl_error *error)
{
    int32_t at = scratch->symbols.count;
    if (at)
        scratch->symbols.items[at - 1].next = at;
    struct symbol symbol = {token, at - 1, NO_SYMBOL};
    return ARRAY_PUSH(&scratch->symbols, symbol, error);
}

/* An unknown token is owed until the next known character, so that a run of them can fuse. */
static bool settle_unknown(const struct bpe *bpe, struct bpe_scratch *scratch, bool *owed, sl_error *error)
{
    bool ok = !*owed || add_symbol(scratch, bpe->unknown, error);
    *owed = false;
    return ok;
}

static bool add_missing(const struct bpe *bpe, struct bpe_scratch *scratch, struct slice character,
                        bool *owed, sl_error *error)
{
    bool spelled = true, ok = true;
    for (size_t i = 0; i < character.length; i++)
        spelled &= bpe->bytes[(uint8_t)character.bytes[i]] != NO_TOKEN;
    if (spelled) {
        for (size_t i = 0; ok && i < character.length; i++)
            ok = add_symbol(scratch, bpe->bytes[(uint8_t)character.bytes[i]], error);
    } else if (bpe->unknown != NO_TOKEN) {
        ok = bpe->fuse_unknown || settle_unknown(bpe, scratch, owed, error);
        *owed = true;
    }
    return ok;
}

/* No merge crosses two bytes that no token has side by side. Merging up to each such place keeps the queue
 * short where the word is a whole prompt. */
static bool may_cross(const struct bpe *bpe, const char *boundary)
{
    uint8_t before = boundary[-1], after = boundary[0];
    return bpe->neighbours[before][after / 8] >> after % 8 & 1;
}

bool bpe_encode(const struct bpe *bpe, struct bpe_scratch *scratch, struct slice word, struct tokens *out,
                sl_error *error)
{
    if (word.length > INT32_MAX)
        return FAIL(error, SL_ERROR_ARGUMENT, "the text is too long to tokenize; pass it in parts");
    sl_token whole = bpe->ignore_merges ? find_ordinary(bpe->vocab, word) : NO_TOKEN;
    if (whole != NO_TOKEN)
        return ARRAY_PUSH(out, whole, error);

    bool ok = true, owed = false, after_known = false;
    for (size_t at = 0; ok && at < word.length;) {
        struct character next = unicode_at(word, at);
        struct slice spelling = slice_between(word, at, at + next.length);
        sl_token token = (uint32_t)next.code < BYTE_LEVEL_CODES ? bpe->characters[next.code]
                                                                : find_ordinary(bpe->vocab, spelling);
        if (token == NO_TOKEN)
            ok = add_missing(bpe, scratch, spelling, &owed, error);
        else if (after_known && !may_cross(bpe, spelling.bytes))
            ok = drain(bpe, scratch, out, error) && add_symbol(scratch, token, error);
        else
            ok = settle_unknown(bpe, scratch, &owed, error) && add_symbol(scratch, token, error);
        after_known = token != NO_TOKEN;
        at += next.length;
    }
    return ok && settle_unknown(bpe, scratch, &owed, error) && drain(bpe, scratch, out, error);
}

void bpe_scratch_free(struct bpe_scratch *scratch)
{
    free(scratch->symbols.items);
    free(scratch->queue.items);
    free(scratch->pair.items);
}
