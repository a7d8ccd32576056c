/* An embedding of the token for each layer, which a third block lets into the hidden state. */
#pragma once

#include "model/blocks/block.h"

/* It reads `hidden` as it is. Its measure covers inputs_embed too. */
extern const struct block input_block;

/* What all the layers share. */
void inputs_bind(struct binder *binder);

/* Fills `inputs`, while `hidden` holds the tokens' embeddings. */
bool inputs_embed(struct pass *pass, const struct row *rows);
