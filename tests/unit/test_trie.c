/* What the prefix cache forgets when it knows as many pages as it can. */
#include "support.h"

#include "kv/prefix/tree.h"

#include <stdlib.h>
#include <unistd.h>

static struct trie_node *add_text(struct trie *trie, sl_token first, size_t pages)
{
    struct trie_node *node = &trie->root;
    for (size_t i = 0; node && i < pages; i++)
        node = trie_child(trie, node, (sl_token[PAGE_TOKENS]){first}, PAGE_TOKENS);
    return node;
}

static size_t pages_of(const struct trie *trie, sl_token first)
{
    const struct trie_node *node = trie->root.first_child;
    while (node && *node->label.tokens != first)
        node = node->next_sibling;
    size_t count = 0;
    for (; node; node = node->first_child)
        count++;
    return count;
}

static void the_least_wanted_text_goes_from_its_end(void **state)
{
    (void)state;
    enum { HALF = TRIE_LIMIT / 2 };
    struct trie *trie = calloc(1, sizeof *trie);
    struct trie_node *first = add_text(trie, 1, HALF);
    add_text(trie, 2, HALF);
    usleep(1000);
    trie_touch(trie, first);
    assert_non_null(add_text(trie, 3, 10));
    assert_int_equal(pages_of(trie, 1), HALF);
    assert_int_equal(pages_of(trie, 2), HALF - 10);
    assert_null(add_text(trie, 3, TRIE_LIMIT + 1));
    assert_int_equal(pages_of(trie, 3), TRIE_LIMIT);
    free(trie);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_least_wanted_text_goes_from_its_end)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
