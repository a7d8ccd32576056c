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

void prefix_tree_remove(struct prefix_tree *tree, struct prefix_node *leaf)
{
    for (unsigned kind = 0; kind < PAGE_KINDS; kind++) {
        page_release(tree->kv, leaf->pages[kind]);
        if (leaf->on_disk[kind])
            tree->disk->remove(tree->disk, &leaf->label, kind);
    }
    struct prefix_node **link = &leaf->parent->first_child;
    while (*link != leaf)
        link = &(*link)->next_sibling;
    *link = leaf->next_sibling;
    *leaf = (struct prefix_node){0};
}

/* A node that was never used, or else the least recently used leaf. A free node has a stamp of zero. */
static struct prefix_node *take_node(struct prefix_tree *tree, const struct prefix_node *spared)
{
    if (tree->count < PREFIX_NODE_LIMIT)
        return &tree->nodes[tree->count++];
    struct prefix_node *oldest = NULL;
    for (struct prefix_node *node = tree->nodes; node < tree->nodes + tree->count; node++)
        if (!node->first_child && node != spared && (!oldest || node->stamp < oldest->stamp))
            oldest = node;
    if (oldest && oldest->parent)
        prefix_tree_remove(tree, oldest);
    return oldest;
}

struct prefix_node *prefix_tree_child(struct prefix_tree *tree, struct prefix_node *parent,
                                      const sl_token *tokens, uint32_t count)
{
    for (struct prefix_node *child = parent->first_child; child; child = child->next_sibling)
        if (child->label.count == count && common_tokens(child->label.tokens, tokens, count) == count)
            return child;

    struct prefix_node *child = take_node(tree, parent);
    if (!child)
        return NULL;
    bool first = parent == &tree->root;
    *child = (struct prefix_node){
        .label = {parent->id, .depth = first ? 0 : parent->label.depth + 1, .count = count},
        .parent = parent,
        .next_sibling = parent->first_child,
        .stamp = first ? os_microseconds() : parent->stamp - 1};
    memcpy(child->label.tokens, tokens, count * sizeof *tokens);
    child->id = page_label_id(&child->label);
    parent->first_child = child;
    return child;
}

void prefix_tree_touch(struct prefix_tree *tree, struct prefix_node *node)
{
    for (uint64_t now = os_microseconds(); node != &tree->root; node = node->parent) {
        node->stamp = now - node->label.depth;
        for (unsigned kind = 0; kind < PAGE_KINDS; kind++)
            node->on_disk[kind] =
                node->on_disk[kind] && tree->disk->touch(tree->disk, &node->label, kind, node->stamp);
    }
}

static struct prefix_node *find_parent(struct prefix_tree *tree, const struct page_label *label)
{
    if (!label->depth)
        return &tree->root;
    /* Files come in order of depth, so the parent is among the last nodes. */
    for (size_t i = tree->count; i-- && tree->nodes[i].label.depth + 1 >= label->depth;)
        if (memcmp(&tree->nodes[i].id, &label->parent, sizeof label->parent) == 0)
            return tree->nodes[i].label.count == PAGE_TOKENS ? &tree->nodes[i] : NULL;
    return NULL;
}

static void add_disk_page(void *context, const struct page_label *label, unsigned kind, uint64_t stamp)
{
    struct prefix_tree *tree = context;
    struct prefix_node *parent = tree->count < PREFIX_NODE_LIMIT ? find_parent(tree, label) : NULL;
    struct prefix_node *node = parent ? prefix_tree_child(tree, parent, label->tokens, label->count) : NULL;
    if (node) {
        node->on_disk[kind] = true;
        node->stamp = MIN(node->stamp, stamp);
    }
}

void prefix_tree_load(struct prefix_tree *tree)
{
    tree->disk->list(tree->disk, add_disk_page, tree);
}
