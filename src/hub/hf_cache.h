/* One repository's part of the Hugging Face cache, in the layout that huggingface_hub reads and writes:
 *
 *     models--org--repo/refs/main               the commit
 *     models--org--repo/snapshots/COMMIT/NAME   a link to a blob, or on some systems the file itself
 *     models--org--repo/blobs/HASH              HASH.incomplete while it downloads
 *     .locks/models--org--repo/HASH.lock
 *
 * A snapshot holds only the files that someone has asked for, so Sluice adds:
 *
 *     models--org--repo/.sluice/COMMIT          the model files that the commit has, one per line
 *     models--org--repo/.sluice/history         the commits that have been main, the latest first */
#pragma once

#include "base/file.h"

#include <string.h>

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64, HISTORY_LIMIT = 256 };

#define SIZE_UNKNOWN UINT64_MAX

/* Whether the text is exactly `digits` lower-case hexadecimal digits, and so is safe to put in a path. */
static inline bool is_hex_hash(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

struct hf_cache {
    struct path_text folder, locks;
    struct path_text snapshot; /* a folder that is named by its commit; empty until one is chosen */
    char history[HISTORY_LIMIT + 1][SHA1_DIGITS + 1]; /* refs/main at the time of opening, then older ones */
    size_t history_count;
};

/* Writes nothing to the disk, and takes what it cannot read as not cached. There is nothing to close. */
void hf_cache_open(struct hf_cache *cache, const char *root, const char *repo);

void hf_cache_use_snapshot(struct hf_cache *cache, const char *commit);

/* Switches to a commit's snapshot, and records which files the commit has. */
bool hf_cache_begin(struct hf_cache *cache, const char *commit, const struct names *files, sl_error *error);

/* Points refs/main at the snapshot. */
bool hf_cache_publish(const struct hf_cache *cache, sl_error *error);

/* Adds the files that are recorded for the commit. With no record, *recorded is false, and it adds the files
 * that are in the snapshot. */
bool hf_cache_list(const struct hf_cache *cache, struct names *out, bool *recorded, sl_error *error);

/* The path of a file in the snapshot, and that of a blob, whose name is its hash followed by `suffix`. */
struct path_text hf_cache_file(const struct hf_cache *cache, const char *name);
struct path_text hf_cache_blob(const struct hf_cache *cache, const char *hash, const char *suffix);

/* Returns SIZE_UNKNOWN unless there is a regular file at the path. */
uint64_t hf_cache_size(const char *path);

/* Opens a file to read and write, making it and its folders as needed. Returns its descriptor, or -1. */
int hf_cache_create(const char *path, sl_error *error);

/* Links a blob into the snapshot as `name`. */
bool hf_cache_link(const struct hf_cache *cache, const char *hash, const char *name, sl_error *error);

/* Reports errno as the reason why `path` cannot be written. Returns false. */
bool hf_cache_fail(const char *path, sl_error *error);
