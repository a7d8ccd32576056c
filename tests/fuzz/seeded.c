/* Runs each target on its seeds, which it must take, and on the same few changes of them every time. The
 * arguments are the folder of seeds and the number of changed inputs for each. */
#include "fuzz.h"

#include "base/file.h"
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEED_LIMIT = 16 * 1024, CHANGES_IN_A_ROW = 3 };

static const char *seeds_folder;
static unsigned long rounds;

/* A copy of just its size, so that a sanitizer sees a read past its end. */
static bool run(const struct target *target, const char *bytes, size_t size)
{
    char *copy = malloc(size + !size);
    REQUIRE(copy);
    bool taken = target->run((struct text_span){memcpy(copy, bytes, size), copy + size});
    free(copy);
    return taken;
}

static void run_seed(const struct target *target, const char *path)
{
    sl_error error;
    struct string seed = {0};
    assert_ok(file_read(path, SEED_LIMIT, &seed, &error), &error);
    if (!run(target, seed.items, seed.count))
        fail_msg("%s is refused", path);
    char bytes[SEED_LIMIT];
    for (size_t round = 0, size = 0; round < rounds; round++) {
        if (round % CHANGES_IN_A_ROW == 0)
            memcpy(bytes, seed.items, size = seed.count);
        size = mutate(bytes, size, sizeof bytes, round);
        run(target, bytes, size);
    }
    free(seed.items);
}

static void test_target(void **state)
{
    const struct target *target = *state;
    sl_error error;
    struct names seeds = {0};
    char *folder = strdup(path_join(seeds_folder, target->name).text);
    assert_ok(folder && path_list(folder, &seeds, &error), &error);
    assert_true(seeds.count > 0);
    for (size_t i = 0; i < seeds.count; i++) {
        char *path = strdup(path_join(folder, seeds.items[i]).text);
        run_seed(target, path);
        free(path);
    }
    names_free(&seeds);
    free(folder);
}

int main(int count, char **arguments)
{
    REQUIRE(count == 3);
    seeds_folder = arguments[1];
    rounds = strtoul(arguments[2], NULL, 10);
    int failed = 0;
    for (const struct target *target = targets; target->name; target++) {
        const struct CMUnitTest tests[] = {{target->name, test_target, .initial_state = (void *)target}};
        failed += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failed;
}
