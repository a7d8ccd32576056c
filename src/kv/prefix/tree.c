#include "kv/prefix/tree.h"

#include "base/os/os.h"

#include <string.h>

size_t common_tokens(const sl_token *a, const sl_token *b, size_t most)
{
    size_t count = 0;
    while (count < most && a[count] == b[count])
        count++;
    return count;
}

void trie_remove(struct trie *trie, struct trie_node *leaf)
{
    for (unsigned kind = 0; kind < PAGE_KINDS; kind++) {
        page_release(trie->model, leaf->pages[kind]);
        if (leaf->shelved[kind])
            trie->shelf->remove(trie->shelf, &leaf->label, kind);
    }
    struct trie_node **link = &leaf->parent->first_child;
    while (*link != leaf)
        link = &(*link)->next_sibling;
    *link = leaf->next_sibling;
    *leaf = (struct trie_node){0};
}

static struct trie_node *take_node(struct trie *trie, const struct trie_node *spared)
{
    if (trie->count < TRIE_LIMIT)
        return &trie->nodes[trie->count++];
    struct trie_node *oldest = NULL;
    for (struct trie_node *node = trie->nodes; node < trie->nodes + trie->count; node++)
        if (!node->first_child && node != spared && (!oldest || node->stamp < oldest->stamp))
            oldest = node;
    if (oldest && oldest->parent)
        trie_remove(trie, oldest);
    return oldest;
}

struct trie_node *trie_child(struct trie *trie, struct trie_node *parent, const sl_token *tokens,
                             uint32_t count)
{
    for (struct trie_node *child = parent->first_child; child; child = child->next_sibling)
        if (child->label.count == count && common_tokens(child->label.tokens, tokens, count) == count)
            return child;

    struct trie_node *child = take_node(trie, parent);
    if (!child)
        return NULL;
    bool first = parent == &trie->root;
    *child = (struct trie_node){{parent->id, first ? 0 : parent->label.depth + 1, .count = count},
                                .parent = parent,
                                .next_sibling = parent->first_child,
                                .stamp = first ? os_microseconds() : parent->stamp - 1};
    memcpy(child->label.tokens, tokens, count * sizeof *tokens);
    child->id = page_label_id(&child->label);
    return parent->first_child = child;
}

void trie_touch(struct trie *trie, struct trie_node *node)
{
    for (uint64_t now = os_microseconds(); node != &trie->root; node = node->parent) {
        node->stamp = now - node->label.depth;
        for (unsigned kind = 0; kind < PAGE_KINDS; kind++)
            node->shelved[kind] =
                node->shelved[kind] && trie->shelf->touch(trie->shelf, &node->label, kind, node->stamp);
    }
}

static struct trie_node *find_parent(struct trie *trie, const struct page_label *label)
{
    if (!label->depth)
        return &trie->root;
    /* Files come in order of depth, so it is near the end. */
    for (size_t i = trie->count; i-- && trie->nodes[i].label.depth + 1 >= label->depth;)
        if (memcmp(&trie->nodes[i].id, &label->parent, sizeof label->parent) == 0)
            return trie->nodes[i].label.count == PAGE_TOKENS ? &trie->nodes[i] : NULL;
    return NULL;
}

static void add_shelved(void *context, const struct page_label *label, unsigned kind, uint64_t stamp)
{
    struct trie *trie = context;
    struct trie_node *parent = trie->count < TRIE_LIMIT ? find_parent(trie, label) : NULL;
    struct trie_node *node = parent ? trie_child(trie, parent, label->tokens, label->count) : NULL;
    if (node) {
        node->shelved[kind] = true;
        node->stamp = MIN(node->stamp, stamp);
    }
}

void trie_load(struct trie *trie)
{
    trie->shelf->list(trie->shelf, add_shelved, trie);
}

static bool is_idle(const struct page *page)
{
    return page && page->holders == 1;
}

uint64_t trie_idle_bytes(const struct trie *trie)
{
    uint64_t bytes = 0;
    for (const struct trie_node *node = trie->nodes; node < trie->nodes + trie->count; node++)
        for (unsigned kind = 0; kind < PAGE_KINDS; kind++)
            bytes += is_idle(node->pages[kind]) ? page_bytes(trie->model->blueprint, kind) : 0;
    return bytes;
}

void trie_evict_all(struct trie *trie)
{
    for (struct trie_node *node = trie->nodes; node < trie->nodes + trie->count; node++)
        for (unsigned kind = 0; kind < PAGE_KINDS; kind++)
            if (is_idle(node->pages[kind])) {
                page_release(trie->model, node->pages[kind]);
                node->pages[kind] = NULL;
            }
}

uint64_t trie_evict(struct trie *trie)
{
    struct page **victim = NULL;
    uint64_t lowest = UINT64_MAX;
    for (struct trie_node *node = trie->nodes; node < trie->nodes + trie->count; node++)
        for (unsigned kind = 0; kind < PAGE_KINDS; kind++)
            if (is_idle(node->pages[kind]) && node->stamp <= lowest) {
                victim = &node->pages[kind];
                lowest = node->stamp;
            }
    if (!victim)
        return 0;
    uint64_t bytes = page_bytes(trie->model->blueprint, (*victim)->kind);
    page_release(trie->model, *victim);
    *victim = NULL;
    return bytes;
}
