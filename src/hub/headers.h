/* The headers of a hub model, without its weights.
 *
 * They are kept among the Hugging Face tools' assets, in the layout of the cache. A checkpoint's small files
 * are whole there. Each file of weights has only its start, which grows by range requests as it is read. */
#pragma once

#include "sluice.h"

struct headers;

/* `quant` may be NULL. The observer must outlive the result. */
struct headers *headers_open(const char *repo, const char *quant, const sl_observer *observer,
                             sl_error *error);

/* No hash vouches for the start of a file, so unless it made `sense` it is not kept for the next time. */
void headers_close(struct headers *headers, bool sense);

/* Of the GGUF file or the checkpoint's folder. */
const char *headers_path(const struct headers *headers);

/* These three leave any other file as it is, and all if `headers` is NULL. */

/* Has a message name the files by their repository. */
void headers_retell(const struct headers *headers, sl_error *error);

/* The size that the weights' file at `path` has on the hub, or else `size`. */
uint64_t headers_whole_size(const struct headers *headers, const char *path, uint64_t size);

/* Makes the file at `path` at least `end` bytes long, or whole. */
bool headers_reach(struct headers *headers, const char *path, uint64_t end, sl_error *error);
