/* The one forward pass. Prefill, decoding, a chain of drafts, a tree and a batch of sequences are all this
 * call. It goes layer by layer over all the rows, so each weight is read once however many rows there are. */
#pragma once

#include "model/model.h"

struct row {
    struct sequence *sequence;
    sl_token token;
    int32_t parent; /* a tentative row of that sequence, or COMMITTED; the position follows from it */
    bool wants_logits;
};

/* Asked before each layer. It sets the error if it returns false. */
struct layer_callback {
    bool (*proceed)(void *context, uint32_t layers_done, sl_error *error);
    void *context;
};

/* Whether a row may have this token. */
bool forward_check_token(const struct model_layout *layout, sl_token token, sl_error *error);

/* Adds the rows to their sequences, tentatively; on failure it adds none. `checkpoint` may be NULL. */
bool forward(struct model *model, const struct row *rows, uint32_t count,
             const struct layer_callback *on_layer, sl_error *error);

/* Makes the path down to tentative row `last` part of the sequence's text, and forgets the other rows. It
 * reads no weights. If it fails, nothing has changed. */
bool forward_commit(struct model *model, struct sequence *sequence, int32_t last, sl_error *error);

/* The logits of one of the last pass's rows, numbered among those that wanted them. Ask before any commit.
 * They come to the host a row at a time, since most rows of a tree are never looked at, and last until the
 * next call. */
const float *forward_logits(struct model *model, uint32_t index);

/* Some of a row's logits, in the order of their tokens; or all of them, with no `tokens`. */
struct shortlist {
    const float *logits;
    const sl_token *tokens;
    uint32_t count;
};

/* The same for a caller that needs only the `wanted` largest, or all for zero. A GPU then keeps the rest. */
struct shortlist forward_shortlist(struct model *model, uint32_t index, uint32_t wanted);

/* The scratch that such a pass charges to the ledger, and the host's part of that. */
uint64_t forward_bytes(const struct model_layout *layout, uint32_t rows, uint32_t logit_rows);
uint64_t forward_host_bytes(const struct model_layout *layout, uint32_t rows);
