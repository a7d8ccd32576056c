/* What the prefix tree evicts when it has no free node. */
#include "support.h"

#include "kv/prefix/tree.h"

#include <stdlib.h>
#include <unistd.h>

static struct prefix_node *add_text(struct prefix_tree *tree, sl_token first, size_t pages)
{
    struct prefix_node *node = &tree->root;
    for (size_t i = 0; node && i < pages; i++)
        node = prefix_tree_child(tree, node, (sl_token[PAGE_TOKENS]){first}, PAGE_TOKENS);
    return node;
}

static size_t pages_of(const struct prefix_tree *tree, sl_token first)
{
    const struct prefix_node *node = tree->root.first_child;
    while (node && *node->label.tokens != first)
        node = node->next_sibling;
    size_t count = 0;
    for (; node; node = node->first_child)
        count++;
    return count;
}

static void the_least_recently_used_text_is_evicted_from_its_end(void **state)
{
    (void)state;
    enum { HALF = PREFIX_NODE_LIMIT / 2 };
    struct prefix_tree *tree = calloc(1, sizeof *tree);
    struct prefix_node *first = add_text(tree, 1, HALF);
    add_text(tree, 2, HALF);
    usleep(1000);
    prefix_tree_touch(tree, first);
    assert_non_null(add_text(tree, 3, 10));
    assert_int_equal(pages_of(tree, 1), HALF);
    assert_int_equal(pages_of(tree, 2), HALF - 10);
    assert_null(add_text(tree, 3, PREFIX_NODE_LIMIT + 1));
    assert_int_equal(pages_of(tree, 3), PREFIX_NODE_LIMIT);
    free(tree);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_least_recently_used_text_is_evicted_from_its_end)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
