/* The prefix cache: what the model has already computed of any text, for the next that starts the same way.
 *
 * Sequences share its full pages. Each page goes to the shelf as soon as it is kept, so memory can be taken
 * back without a write. Attention resumes at any token. A window resumes where its
 * pages were kept, and a recurrence only at a checkpoint. The cache only ever saves time: what it cannot keep
 * or read back is computed again. */
#pragma once

#include "kv/prefix/tree.h"
#include "kv/sequence.h"

struct prefix_options {
    const char *folder;  /* where pages outlive the process, or NULL for a file that vanishes with it */
    uint64_t disk_limit; /* zero to keep nothing on disk */
    uint64_t idle_limit; /* the most memory for pages that no sequence holds */
    uint64_t key;        /* for a folder: stands for all that decides what a page holds, but for its text */
    const sl_observer *observer;
};

/* What it holds besides pages. The caller charges this to the ledger. */
enum { PREFIX_CACHE_BYTES = sizeof(struct prefix_tree) + PREFIX_DISK_BYTES };

struct prefix_cache;

/* A folder must work. Without one, a disk that cannot be used leaves the cache in memory, with a notice. */
struct prefix_cache *prefix_cache_open(struct kv_cache *kv, struct prefix_options options, sl_error *error);
void prefix_cache_close(struct prefix_cache *prefix_cache);

/* How much of a text the cache has seen, which is more than can be resumed where it lacks a checkpoint. */
struct prefix_match {
    size_t length;
    bool forks; /* what it has seen goes on differently there */
};

/* A new sequence that holds as many of the first `count` tokens as can be resumed. *match starts zeroed. */
struct sequence *prefix_cache_resume(struct prefix_cache *prefix_cache, const sl_token *text, size_t count,
                                     uint32_t draft_limit, struct prefix_match *match, sl_error *error);

/* Keeps the full pages of a sequence's committed text. A checkpoint is all that it takes to resume at its
 * end. */
void prefix_cache_keep(struct prefix_cache *prefix_cache, const struct sequence *sequence,
                       const sl_token *text, bool checkpoint);

/* Frees idle pages until they are within their limit, or until there are none. */
void prefix_cache_settle(struct prefix_cache *prefix_cache);
void prefix_cache_drop_idle(struct prefix_cache *prefix_cache);

/* Gives disk space back if other files have taken from the reserve. Call it often, also while idle: it looks
 * at most once a second. */
void prefix_cache_yield_disk(struct prefix_cache *prefix_cache);

/* Whether this model's texts can resume only at checkpoints, or near them. */
bool prefix_cache_needs_snapshots(const struct kv_layout *layout);
