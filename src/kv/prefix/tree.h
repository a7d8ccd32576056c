/* The texts that the prefix cache knows, as a tree with a page of tokens in each node. A node with fewer
 * tokens is a leaf. Any of a node's pages may be in memory, on the shelf, in both places or in neither. */
#pragma once

#include "kv/prefix/disk.h"

enum { TRIE_LIMIT = 8192 };

struct trie_node {
    struct page_label label;
    struct page_id id;
    struct trie_node *parent, *first_child, *next_sibling; /* a node that is not in use has no parent */
    /* When it was last wanted. It is lower than its parent's, so a text is forgotten from its end. */
    uint64_t stamp;
    struct page *pages[PAGE_KINDS]; /* the state is that after its last token */
    bool shelved[PAGE_KINDS];
};

/* A zeroed one with these two set is empty. */
struct trie {
    struct model *model;
    struct shelf *shelf; /* or NULL */
    struct trie_node root;
    size_t count; /* of nodes that have ever been in use */
    struct trie_node nodes[TRIE_LIMIT];
};

static inline bool trie_has(const struct trie_node *node, unsigned kind)
{
    return node->pages[kind] || node->shelved[kind];
}

/* The tokens before a node's own. */
static inline size_t trie_start(const struct trie_node *node)
{
    return (size_t)node->label.depth * PAGE_TOKENS;
}

size_t common_tokens(const sl_token *a, const sl_token *b, size_t most);

/* Finds or adds the child with just these tokens. To make room it may remove any leaf but `parent`. NULL if
 * there is none. */
struct trie_node *trie_child(struct trie *trie, struct trie_node *parent, const sl_token *tokens,
                             uint32_t count);

/* Removes a leaf, with its pages and its files. */
void trie_remove(struct trie *trie, struct trie_node *leaf);

/* Marks the path to a node as wanted now. */
void trie_touch(struct trie *trie, struct trie_node *node);

/* Adds what earlier processes left on the shelf, which must be a folder. */
void trie_load(struct trie *trie);

/* Idle pages are those that no sequence holds. Eviction frees the least wanted, and never removes a node. */
uint64_t trie_idle_bytes(const struct trie *trie);
uint64_t trie_evict(struct trie *trie); /* returns its bytes, or zero if there is none */
void trie_evict_all(struct trie *trie);
