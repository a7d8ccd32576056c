/* One repository's part of the Hugging Face cache, in the layout that huggingface_hub reads and writes:
 *
 *     models--org--repo/refs/main               the commit
 *     models--org--repo/snapshots/COMMIT/NAME   a link to a blob, or on some systems the file itself
 *     models--org--repo/blobs/HASH              HASH.incomplete while it downloads
 *     .locks/models--org--repo/HASH.lock
 *
 * A snapshot holds only the files that someone has asked for, so Sluice adds:
 *
 *     models--org--repo/.sluice/COMMIT          the model files that the commit has, one a line
 *     models--org--repo/.sluice/history         the commits that have been main, the latest first */
#pragma once

#include "base/path.h"
#include "hub/reply.h"

struct commit {
    char text[SHA1_DIGITS + 1];
};

struct cache {
    char *folder, *locks;
    struct ARRAY_OF(struct commit) history; /* main as it was at opening, and then those before it */
    char commit[SHA1_DIGITS + 1];
    char *snapshot; /* NULL until there is a commit */
};

/* Fills in a zeroed one, and turns to no snapshot yet. Writes nothing. */
bool cache_open(struct cache *cache, const char *root, const char *repo, sl_error *error);
void cache_close(struct cache *cache);

/* Turns to the snapshot of a commit in the history. */
bool cache_turn_back(struct cache *cache, size_t age, sl_error *error);

/* Turns to another commit's snapshot, and records which files the commit has. */
bool cache_begin(struct cache *cache, const char *commit, const struct names *files, sl_error *error);

/* Points refs/main at the snapshot. */
bool cache_publish(const struct cache *cache, sl_error *error);

/* Adds the recorded files of the commit. Without a record, *recorded is false and it adds the snapshot's. */
bool cache_list(const struct cache *cache, struct names *out, bool *recorded, sl_error *error);

/* The size of a file in the snapshot, or of a blob with `suffix` after its hash. SIZE_UNKNOWN if absent. */
uint64_t cache_file_size(const struct cache *cache, const char *name);
uint64_t cache_blob_size(const struct cache *cache, const char *hash, const char *suffix);

/* The caller frees it. */
char *cache_blob_path(const struct cache *cache, const char *hash, const char *suffix, sl_error *error);

/* Opens a file to read and write, making it and its folders as needed. Returns its descriptor, or -1. */
int cache_create(const char *path, sl_error *error);

/* Makes a blob appear in the snapshot. */
bool cache_link(const struct cache *cache, const char *hash, const char *name, sl_error *error);

/* Reports errno as the reason why `path` cannot be written. Returns false. */
bool cache_fail(const char *path, sl_error *error);
