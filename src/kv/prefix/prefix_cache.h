/* The prefix cache keeps the KV pages of earlier texts, so that a text with the same start skips prefill.
 *
 * Sequences share its full pages. Each page is written to disk as soon as it is kept, so memory can be taken
 * back without a write. Full attention can resume at any token, a sliding window only where its pages were
 * kept, and a recurrence only at a snapshot of its state. The cache only ever saves time: what it cannot keep
 * or read back is computed again. The thread that runs the model uses it. */
#pragma once

#include "kv/prefix/tree.h"
#include "kv/sequence.h"

struct prefix_options {
    const char *folder;  /* where pages outlive the process, or NULL for a file that vanishes with it */
    uint64_t disk_limit; /* zero to keep nothing on disk */
    uint64_t idle_limit; /* the most memory for pages that no sequence holds */
    uint64_t key;        /* for a folder: the model's fingerprint */
    const sl_observer *observer;
};

/* The memory that the cache holds besides pages. The caller charges this to the ledger. */
enum { PREFIX_CACHE_BYTES = sizeof(struct prefix_tree) + PREFIX_DISK_BYTES };

struct prefix_cache;

/* Fails if a folder was given and cannot be used. Otherwise an unusable disk only causes a notice. */
struct prefix_cache *prefix_cache_open(struct kv_cache *kv, struct prefix_options options, sl_error *error);
void prefix_cache_close(struct prefix_cache *prefix_cache);

/* How much of a text the cache has seen. That is more than can be resumed where a snapshot is lacking. */
struct prefix_match {
    size_t length;
    bool forks; /* a cached text continues differently from there */
};

/* A new sequence that holds as many of the first `count` tokens as can be resumed. *match starts zeroed. */
struct sequence *prefix_cache_resume(struct prefix_cache *prefix_cache, const sl_token *text, size_t count,
                                     uint32_t draft_limit, struct prefix_match *match, sl_error *error);

/* Keeps the full pages of a sequence's committed text. With `snapshot` it keeps all that it takes to resume
 * at the text's end: the last partial page and the recurrent state too. */
void prefix_cache_keep(struct prefix_cache *prefix_cache, const struct sequence *sequence,
                       const sl_token *text, bool snapshot);

/* These free the pages that no sequence holds: down to idle_limit, or all of them. */
void prefix_cache_settle(struct prefix_cache *prefix_cache);
void prefix_cache_drop_idle(struct prefix_cache *prefix_cache);

/* Frees disk space if other files have taken from the reserve. Call it often, also while idle: it checks at
 * most once a second. */
void prefix_cache_yield_disk(struct prefix_cache *prefix_cache);

/* Whether this model's texts can resume only at snapshots, or near them. */
bool prefix_cache_needs_snapshots(const struct kv_layout *layout);
