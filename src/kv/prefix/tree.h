/* The prefix tree: the texts that the prefix cache knows, with PAGE_TOKENS tokens in each node. A node with
 * fewer is a leaf. Each of a node's pages may be in memory, on disk, in both places or in neither. */
#pragma once

#include "kv/prefix/disk.h"

enum { PREFIX_NODE_LIMIT = 8192 };

struct prefix_node {
    struct page_label label;
    struct page_id id;
    struct prefix_node *parent, *first_child, *next_sibling; /* a node that is not in use has no parent */
    /* When the node was last used. It is lower than its parent's, so a text is evicted from its end. */
    uint64_t stamp;
    struct page *pages[PAGE_KINDS]; /* PAGE_STATE is the snapshot after the node's last token */
    bool on_disk[PAGE_KINDS];
};

/* A zeroed tree with `kv` and `disk` set is empty. */
struct prefix_tree {
    struct kv_cache *kv;
    struct prefix_disk *disk; /* or NULL */
    struct prefix_node root;
    size_t count; /* of nodes that have ever been in use */
    struct prefix_node nodes[PREFIX_NODE_LIMIT];
};

static inline bool prefix_tree_has(const struct prefix_node *node, unsigned kind)
{
    return node->pages[kind] || node->on_disk[kind];
}

/* The position of a node's first token. */
static inline size_t prefix_tree_start(const struct prefix_node *node)
{
    return (size_t)node->label.depth * PAGE_TOKENS;
}

/* The length of the common prefix of a and b, up to `most`. */
size_t common_tokens(const sl_token *a, const sl_token *b, size_t most);

/* Finds or adds the child with just these tokens. To make room it may remove any leaf but `parent`. It
 * returns NULL if the tree is full and has no such leaf. */
struct prefix_node *prefix_tree_child(struct prefix_tree *tree, struct prefix_node *parent,
                                      const sl_token *tokens, uint32_t count);

/* Removes a leaf, with its pages and its files. */
void prefix_tree_remove(struct prefix_tree *tree, struct prefix_node *leaf);

/* Marks the path to a node as used now. */
void prefix_tree_touch(struct prefix_tree *tree, struct prefix_node *node);

/* Adds what earlier processes left on disk. The tree's disk must be a folder. */
void prefix_tree_load(struct prefix_tree *tree);
