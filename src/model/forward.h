/* The one forward pass. Prefill, decoding, a chain of drafts, a tree and a batch of sequences are all this
 * call. It goes layer by layer over all the rows, so each weight is read once however many rows there are. */
#pragma once

#include "model/sequence.h"

struct row {
    struct sequence *sequence;
    sl_token token;
    int32_t parent; /* a tentative row of that sequence, or COMMITTED; the position follows from it */
    bool wants_logits;
};

/* Asked before each layer. It sets the error if it returns false. */
struct checkpoint {
    bool (*proceed)(void *context, uint32_t layers_done, sl_error *error);
    void *context;
};

/* Whether a row may have this token. */
bool forward_knows(const struct blueprint *blueprint, sl_token token, sl_error *error);

/* Adds the rows to their sequences, tentatively; on failure it adds none. `checkpoint` may be NULL. */
bool forward(struct model *model, const struct row *rows, uint32_t count, const struct checkpoint *checkpoint,
             sl_error *error);

/* The logits of one of the last pass's rows, numbered among those that wanted them. Ask before any commit.
 * They come to the host a row at a time, since most rows of a tree are never looked at, and last until the
 * next call. */
const float *forward_logits(struct model *model, uint32_t index);

/* The scratch that such a pass charges to the ledger. */
uint64_t forward_bytes(const struct blueprint *blueprint, uint32_t rows, uint32_t logit_rows);
