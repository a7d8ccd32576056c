/* An embedding of the token for each layer, which a third block lets into the hidden state. */
#pragma once

#include "model/blocks/block.h"

/* It reads `hidden` as it is. Its measure covers per_layer_embed too. */
extern const struct block per_layer_embed_block;

/* What all the layers share. */
void per_layer_embed_bind(struct binder *binder);

/* Fills `inputs`, while `hidden` holds the tokens' embeddings. */
bool per_layer_embed(struct pass *pass, const struct row *rows);
