/* SentencePiece ranks tokens by scores, and transformers turns those into merges. This turns them back. */
#pragma once

#include "text/tokenizer/bpe.h"

/* One for each token, for the caller to free. Merges that no scores could have made are refused. */
float *scores_from_merges(const struct bpe *bpe, sl_error *error);
