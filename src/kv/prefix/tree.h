/* The texts that the prefix cache knows, as a tree with a page of tokens in each node. A node with fewer
 * tokens is a leaf. Any of a node's pages may be in memory, on the shelf, in both places or in neither. */
#pragma once

#include "kv/prefix/disk.h"

enum { PREFIX_NODE_LIMIT = 8192 };

struct prefix_node {
    struct page_label label;
    struct page_id id;
    struct prefix_node *parent, *first_child, *next_sibling; /* a node that is not in use has no parent */
    /* When it was last wanted. It is lower than its parent's, so a text is forgotten from its end. */
    uint64_t stamp;
    struct page *pages[PAGE_KINDS]; /* the state is that after its last token */
    bool on_disk[PAGE_KINDS];
};

/* A zeroed one with these two set is empty. */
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

/* The tokens before a node's own. */
static inline size_t prefix_tree_start(const struct prefix_node *node)
{
    return (size_t)node->label.depth * PAGE_TOKENS;
}

size_t common_tokens(const sl_token *a, const sl_token *b, size_t most);

/* Finds or adds the child with just these tokens. To make room it may remove any leaf but `parent`. NULL if
 * there is none. */
struct prefix_node *prefix_tree_child(struct prefix_tree *tree, struct prefix_node *parent,
                                      const sl_token *tokens, uint32_t count);

/* Removes a leaf, with its pages and its files. */
void prefix_tree_remove(struct prefix_tree *tree, struct prefix_node *leaf);

/* Marks the path to a node as wanted now. */
void prefix_tree_touch(struct prefix_tree *tree, struct prefix_node *node);

/* Adds what earlier processes left on the shelf, which must be a folder. */
void prefix_tree_load(struct prefix_tree *tree);

/* Idle pages are those that no sequence holds. Eviction frees the least wanted, and never removes a node. */
uint64_t prefix_tree_idle_bytes(const struct prefix_tree *tree);
uint64_t prefix_tree_evict(struct prefix_tree *tree); /* returns its bytes, or zero if there is none */
void prefix_tree_evict_all(struct prefix_tree *tree);
