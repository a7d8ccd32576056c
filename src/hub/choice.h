/* Which of a repository's files a name like org/repo[:QUANT] stands for. */
#pragma once

#include "base/path.h"

#define DEFAULT_QUANT "Q4_K_M"

struct choice {
    bool checkpoint;
    /* The shards of a GGUF model. For a checkpoint, all but the weights, which its index may have to name. */
    struct names files;
};

/* Fills in a zeroed choice from the repository's `files`. `quant` may be NULL. The caller frees the names. */
bool choice_make(const char *repo, const struct names *files, const char *quant, struct choice *out,
                 sl_error *error);

/* Whether a file can have a bearing on any choice. */
bool choice_may_need(const char *name);

bool choice_is_checkpoint(const struct names *files);
bool choice_has_tokenizer(const struct names *files);
