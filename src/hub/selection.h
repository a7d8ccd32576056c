/* Which of a repository's files a name like org/repo[:QUANT] stands for. This works on file names alone. */
#pragma once

#include "base/file.h"

#define DEFAULT_QUANT "Q4_K_M"

struct hub_selection {
    bool checkpoint;
    struct names companions; /* a checkpoint's config, tokenizer, chat template and index */
    struct names weights;
};

/* Fills in a zeroed selection from the repository's `files`. `quant` may be NULL. For a checkpoint, `weights`
 * is left empty, since the index has to be read to name them. Free the selection after a failure too. */
bool selection_make(const char *repo, const struct names *files, const char *quant, struct hub_selection *out,
                    sl_error *error);
void selection_free(struct hub_selection *selection);

/* Returns the path of the first GGUF shard or of the checkpoint folder, for the caller to free. */
char *selection_path(const struct hub_selection *selection, const char *snapshot, sl_error *error);

/* Adds the first shard of each GGUF model and drafter head among `files` to `models`. */
bool selection_gguf_models(const struct names *files, struct names *models, sl_error *error);

/* Returns the QUANT that selects `model` from `models`: its quantization if that is enough, else its name. */
struct path_text selection_label(const struct names *models, const char *model);

/* Whether a file of this name can affect any selection. */
bool selection_may_need(const char *name);

bool selection_is_companion(const char *name);
bool selection_is_checkpoint(const struct names *files);
bool selection_has_tokenizer(const struct names *files);
