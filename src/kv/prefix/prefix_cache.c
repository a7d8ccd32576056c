#include "kv/prefix/prefix_cache.h"

#include "base/observer.h"
#include "base/os/os.h"
#include "format/sample.h"
#include "kv/aux_hidden.h"
#include "kv/paging.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { RETRY_WRITE_SECONDS = 60 };

struct prefixes {
    struct prefix_options options;
    double next_write; /* after a failure, the shelf is left alone until then */
    double next_yield;
    struct trie trie;
};

bool prefixes_need_checkpoints(const struct blueprint *blueprint)
{
    return page_bytes(blueprint, PAGE_STATE) || page_bytes(blueprint, REACH_WINDOW);
}

/* Stands for all that decides what a page holds, but for its text. The files' identity shows any edit, and
 * the sample tells weights apart on a read-only image, whose inodes and times are the same for every model.
 */
static bool find_key(const struct model *model, const char *kernels, uint64_t *key, sl_error *error)
{
    const struct blueprint *blueprint = model->blueprint;
    const struct tapping *tapping = &blueprint->tapping;
    const uint32_t settings[] = {ARITHMETIC_REVISION, blueprint->kv_bits, blueprint->short_rope};
    if (!catalog_sample(blueprint->catalog, key, error))
        return false;
    *key = catalog_fingerprint(blueprint->catalog, *key);
    *key = XXH3_64bits_withSeed(SLUICE_VERSION, sizeof SLUICE_VERSION, *key);
    *key = XXH3_64bits_withSeed(kernels, strlen(kernels), *key);
    *key = XXH3_64bits_withSeed(settings, sizeof settings, *key);
    *key = XXH3_64bits_withSeed(model->frequencies, sizeof model->frequencies, *key);
    *key = XXH3_64bits_withSeed(tapping->depths, tapping->count * sizeof *tapping->depths, *key);
    return true;
}

static bool open_folder(struct trie *trie, const struct prefix_options *options, sl_error *error)
{
    uint64_t key;
    if (find_key(trie->model, options->kernels, &key, error))
        trie->shelf = shelf_folder_open(options->folder, options->disk_limit, key, trie->model, error);
    if (trie->shelf)
        trie_load(trie);
    return trie->shelf != NULL;
}

static void open_temporary(struct trie *trie, const struct prefix_options *options)
{
    sl_error error;
    shelf_remove_obsolete(options->observer);
    trie->shelf = shelf_temporary_open(options->disk_limit, trie->model, &error);
    if (!trie->shelf)
        observer_notice(options->observer, "the prefix cache is in memory only: %s", error.message);
}

static bool evict(void *context)
{
    return trie_evict(context) > 0;
}

/* A shelf on another disk than the spill file still has its reserve, and so keeps its pages. */
static bool give_way_to_spill(void *shelf, int cause)
{
    return cause == EDQUOT ? shelf_give_reserve(shelf) : cause == ENOSPC && shelf_restore_reserve(shelf);
}

struct prefixes *prefixes_open(struct model *model, struct prefix_options options, sl_error *error)
{
    struct prefixes *prefixes = allocate(1, sizeof *prefixes, error);
    if (!prefixes)
        return NULL;
    struct trie *trie = &prefixes->trie;
    prefixes->options = options;
    trie->model = model;
    if (options.disk_limit && !options.folder) {
        open_temporary(trie, &options);
    } else if (options.disk_limit && !open_folder(trie, &options, error)) {
        free(prefixes);
        return NULL;
    }
    model->evictor = model->device->ledger->evictor = (struct evictor){evict, trie};
    if (trie->shelf)
        model->spill_options.rival = (struct disk_rival){give_way_to_spill, trie->shelf};
    return prefixes;
}

void prefixes_close(struct prefixes *prefixes)
{
    if (!prefixes)
        return;
    struct model *model = prefixes->trie.model;
    struct shelf *shelf = prefixes->trie.shelf;
    prefixes_drop_idle(prefixes);
    model->evictor = model->device->ledger->evictor = (struct evictor){0};
    if (shelf)
        shelf->close(shelf);
    free(prefixes);
}

void prefixes_yield_disk(struct prefixes *prefixes)
{
    if (!prefixes->trie.shelf || os_seconds() < prefixes->next_yield)
        return;
    shelf_restore_reserve(prefixes->trie.shelf);
    prefixes->next_yield = os_seconds() + 1;
}

void prefixes_settle(struct prefixes *prefixes)
{
    for (uint64_t idle = trie_idle_bytes(&prefixes->trie); idle > prefixes->options.idle_limit;)
        idle -= trie_evict(&prefixes->trie);
}

void prefixes_drop_idle(struct prefixes *prefixes)
{
    trie_evict_all(&prefixes->trie);
}

static struct page *new_page(struct model *model, unsigned kind, sl_error *error)
{
    return kind >= REACHES || paging_make_room(model, kind, error) ? page_create(model, kind, error) : NULL;
}

static struct page *copy_of(struct model *model, unsigned kind, const buffer *data, sl_error *error)
{
    struct page *copy = new_page(model, kind, error);
    if (copy)
        model->device->copy(model->device, copy->data, data, page_bytes(model->blueprint, kind));
    return copy;
}

/* Resuming */

/* The first `length` tokens of a text, the last of which are in `node`. */
struct resumption {
    struct trie_node *node;
    size_t length;
};

/* `window_from` is the first page of an unbroken run of window pages that leads up to the node. */
static bool resumes_at(const struct blueprint *blueprint, const struct trie_node *node, size_t length,
                       size_t window_from)
{
    for (unsigned kind = 0; kind <= PAGE_STATE; kind++)
        if (page_bytes(blueprint, kind) && !trie_has(node, kind))
            return false;
    return (!page_bytes(blueprint, PAGE_STATE) || length == trie_start(node) + node->label.count) &&
           (!page_bytes(blueprint, REACH_WINDOW) || paging_first_seen(blueprint, length) >= window_from);
}

static struct resumption find(struct trie *trie, const sl_token *text, size_t count,
                              struct prefix_match *match)
{
    const struct blueprint *blueprint = trie->model->blueprint;
    struct resumption best = {&trie->root, 0};
    size_t window_from = 0;
    for (struct trie_node *parent = &trie->root, *next; parent; parent = next) {
        next = NULL;
        for (struct trie_node *node = parent->first_child; node; node = node->next_sibling) {
            size_t start = trie_start(node);
            size_t same =
                common_tokens(node->label.tokens, text + start, MIN(node->label.count, count - start));
            if (start + same > match->length)
                *match = (struct prefix_match){start + same, false};
            match->forks |= start + same == match->length && same < node->label.count && start + same < count;
            if (!same || (page_bytes(blueprint, REACH_ALL) && !trie_has(node, REACH_ALL)))
                continue;
            if (start + same > best.length && resumes_at(blueprint, node, start + same, window_from))
                best = (struct resumption){node, start + same};
            next = same == PAGE_TOKENS ? node : next;
        }
        if (next && !trie_has(next, REACH_WINDOW))
            window_from = next->label.depth + 1;
    }
    return best;
}

/* The caller holds the result. One that is lost is SL_ERROR_FORMAT. */
static struct page *fetch(struct prefixes *prefixes, struct trie_node *node, unsigned kind, sl_error *error)
{
    struct trie *trie = &prefixes->trie;
    if (node->pages[kind])
        return page_hold(node->pages[kind]);
    if (!node->shelved[kind]) {
        error_set(error, SL_ERROR_FORMAT, "a cached page was evicted");
        return NULL;
    }
    struct page *page = new_page(trie->model, kind, error);
    if (!page)
        return NULL;
    if (trie->shelf->read(trie->shelf, &node->label, page, error))
        return page_hold(node->pages[kind] = page);
    observer_notice(prefixes->options.observer, "%s", error->message);
    node->shelved[kind] = false;
    page_release(trie->model, page);
    return NULL;
}

/* The sequence will write to a page that it has not filled, so of that one it gets a copy. */
static struct page *fetch_for(struct prefixes *prefixes, struct trie_node *node, unsigned kind, size_t length,
                              sl_error *error)
{
    struct page *page = fetch(prefixes, node, kind, error);
    if (!page || length >= trie_start(node) + PAGE_TOKENS)
        return page;
    struct page *copy = copy_of(prefixes->trie.model, kind, page->data, error);
    page_release(prefixes->trie.model, page);
    return copy;
}

static bool attach(struct prefixes *prefixes, struct trie_node *node, enum reach reach, size_t length,
                   struct sequence *sequence, sl_error *error)
{
    struct model *model = sequence->model;
    if (!page_bytes(model->blueprint, reach))
        return true;
    if (reach == REACH_WINDOW && node->label.depth < paging_first_seen(model->blueprint, length))
        return paging_append(sequence, reach, NULL, error);
    struct page *page = fetch_for(prefixes, node, reach, length, error);
    return page && paging_append(sequence, reach, page, error);
}

/* A drafter makes do with as many of the latest as can be had. */
static bool attach_taps(struct prefixes *prefixes, struct resumption at, struct sequence *sequence,
                        sl_error *error)
{
    if (!taps_resume(sequence, error))
        return false;
    for (struct trie_node *node = at.node; node->parent && taps_want_earlier(sequence); node = node->parent) {
        struct page *page = fetch_for(prefixes, node, PAGE_TAPS, at.length, &(sl_error){0});
        if (!page)
            break;
        taps_prepend(sequence, page);
    }
    return true;
}

static bool restore(struct prefixes *prefixes, struct resumption at, struct sequence *sequence,
                    sl_error *error)
{
    size_t depth = divide_up(at.length, PAGE_TOKENS);
    struct trie_node **path = allocate(depth, sizeof(struct trie_node *), error);
    bool ok = path != NULL;
    for (struct trie_node *node = at.node; ok && node->parent; node = node->parent)
        path[node->label.depth] = node;
    for (size_t i = 0; ok && i < depth; i++) {
        ok = attach(prefixes, path[i], REACH_ALL, at.length, sequence, error) &&
             attach(prefixes, path[i], REACH_WINDOW, at.length, sequence, error);
        sequence->length = (uint32_t)MIN(at.length, (i + 1) * PAGE_TOKENS);
    }
    free(path);
    ok = ok && attach_taps(prefixes, at, sequence, error);
    if (!ok || !at.length || !sequence->committed)
        return ok;

    struct model *model = sequence->model;
    struct page *state = fetch(prefixes, at.node, PAGE_STATE, error);
    if (!state)
        return false;
    model->device->copy(model->device, sequence->committed, state->data,
                        page_bytes(model->blueprint, PAGE_STATE));
    page_release(model, state);
    return true;
}

struct sequence *prefixes_resume(struct prefixes *prefixes, const sl_token *text, size_t count,
                                 uint32_t draft_limit, struct prefix_match *match, sl_error *error)
{
    /* Each failure leaves the cache with a page less, or else ends the tries. */
    for (;;) {
        struct sequence *sequence = sequence_create(prefixes->trie.model, draft_limit, error);
        if (!sequence)
            return NULL;
        struct resumption at = find(&prefixes->trie, text, count, match);
        trie_touch(&prefixes->trie, at.node);
        if (restore(prefixes, at, sequence, error))
            return sequence;
        sequence_free(sequence);
        if (!at.length)
            return NULL;
        if (error->status != SL_ERROR_FORMAT)
            count = (at.length - 1) / PAGE_TOKENS * PAGE_TOKENS;
    }
}

/* Keeping */

static void shelve(struct prefixes *prefixes, struct trie_node *node, unsigned kind)
{
    struct shelf *shelf = prefixes->trie.shelf;
    if (!shelf || !node->pages[kind] || node->shelved[kind] || os_seconds() < prefixes->next_write)
        return;
    sl_error error;
    node->shelved[kind] = shelf->write(shelf, &node->label, node->pages[kind], node->stamp, &error);
    if (node->shelved[kind])
        return;
    observer_notice(prefixes->options.observer, "the prefix cache is in memory only: %s", error.message);
    prefixes->next_write = os_seconds() + RETRY_WRITE_SECONDS;
}

static void keep_page(struct prefixes *prefixes, struct trie_node *node, unsigned kind, struct page *page)
{
    if (page && !node->pages[kind])
        node->pages[kind] = node->label.count == PAGE_TOKENS
                                ? page_hold(page)
                                : copy_of(prefixes->trie.model, kind, page->data, &(sl_error){0});
    shelve(prefixes, node, kind);
}

static void keep_pages(struct prefixes *prefixes, struct trie_node *node, const struct sequence *sequence)
{
    for (enum reach reach = 0; reach < REACHES; reach++)
        keep_page(prefixes, node, reach, paging_page(sequence, reach, node->label.depth));
    keep_page(prefixes, node, PAGE_TAPS, taps_page(sequence, node->label.depth));
}

/* Whether `node` serves every text that would resume from these tokens, when there is no recurrence. */
static bool covers(const struct trie_node *node, const sl_token *tokens, uint32_t count,
                   const struct blueprint *blueprint)
{
    for (enum reach reach = 0; reach < REACHES; reach++)
        if (page_bytes(blueprint, reach) && !trie_has(node, reach))
            return false;
    return !page_bytes(blueprint, PAGE_STATE) && node->label.count >= count &&
           common_tokens(node->label.tokens, tokens, count) == count;
}

static void remove_covered_siblings(struct trie *trie, const struct trie_node *node)
{
    for (struct trie_node *sibling = node->parent->first_child, *next; sibling; sibling = next) {
        next = sibling->next_sibling;
        if (sibling->label.count < node->label.count &&
            covers(node, sibling->label.tokens, sibling->label.count, trie->model->blueprint))
            trie_remove(trie, sibling);
    }
}

static struct trie_node *keep_node(struct prefixes *prefixes, struct trie_node *parent,
                                   const struct sequence *sequence, const sl_token *tokens, uint32_t count)
{
    struct trie *trie = &prefixes->trie;
    for (struct trie_node *node = parent->first_child; node && count < PAGE_TOKENS; node = node->next_sibling)
        if (covers(node, tokens, count, trie->model->blueprint))
            return node;
    struct trie_node *node = trie_child(trie, parent, tokens, count);
    if (node) {
        keep_pages(prefixes, node, sequence);
        remove_covered_siblings(trie, node);
    }
    return node;
}

void prefixes_keep(struct prefixes *prefixes, const struct sequence *sequence, const sl_token *text,
                   bool checkpoint)
{
    struct trie *trie = &prefixes->trie;
    struct trie_node *node = &trie->root;
    size_t end = checkpoint ? sequence->length : round_down(sequence->length, PAGE_TOKENS);
    for (size_t start = 0; start < end; start += PAGE_TOKENS) {
        node = keep_node(prefixes, node, sequence, text + start, (uint32_t)MIN(end - start, PAGE_TOKENS));
        if (!node)
            break;
    }
    if (end && node && checkpoint) {
        trie_touch(trie, node);
        if (sequence->committed && !trie_has(node, PAGE_STATE))
            node->pages[PAGE_STATE] = copy_of(trie->model, PAGE_STATE, sequence->committed, &(sl_error){0});
        shelve(prefixes, node, PAGE_STATE);
    }
    prefixes_settle(prefixes);
}
