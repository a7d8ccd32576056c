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

/* Adds the rows to their sequences, tentatively; on failure it adds none. *logits has a vocabulary's worth
 * for each row that wants them, and lasts until the next pass or commit. `checkpoint` may be NULL. */
bool forward(struct model *model, const struct row *rows, uint32_t count, const struct checkpoint *checkpoint,
             const float **logits, sl_error *error);

/* The scratch that such a pass charges to the ledger. */
uint64_t forward_bytes(const struct blueprint *blueprint, uint32_t rows, uint32_t logit_rows);
