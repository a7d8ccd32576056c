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

/* The path of its first GGUF file or its folder, for the caller to free. */
char *choice_path(const struct choice *choice, const char *snapshot, sl_error *error);

/* Adds the first file of each GGUF model and trained head. */
bool choice_gguf_models(const struct names *files, struct names *models, sl_error *error);

/* The shortest QUANT that picks `model` from among those. */
struct choice_quant {
    char text[1024];
};
struct choice_quant choice_quant(const struct names *models, const char *model);

/* Whether a file can have a bearing on any choice. */
bool choice_may_need(const char *name);

/* Whether it is one of the files that go with a checkpoint's weights. */
bool choice_is_companion(const char *name);

bool choice_is_checkpoint(const struct names *files);
bool choice_has_tokenizer(const struct names *files);
