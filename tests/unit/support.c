#include "support.h"

#include "base/array.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void assert_ok(bool ok, const sl_error *error)
{
    if (!ok)
        fail_msg("%s", error->message);
}

void assert_failed(bool ok, const sl_error *error, sl_status status, const char *words)
{
    if (ok)
        fail_msg("expected an error with \"%s\"", words);
    if (error->status != status || !strstr(error->message, words))
        fail_msg("expected status %d with \"%s\", got %d: %s", status, words, error->status, error->message);
}

int folder_setup(void **state)
{
    sl_error error;
    const char *parent = getenv("TMPDIR");
    *state = string_format(&error, "%s/sluice-test-XXXXXX", parent ? parent : ".");
    return *state && mkdtemp(*state) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int remove_folder(const char *folder)
{
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int folder_teardown(void **state)
{
    int result = remove_folder(*state);
    free(*state);
    return result;
}

char *write_file(const char *folder, const char *name, const void *bytes, size_t length)
{
    sl_error error;
    char *path = string_format(&error, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
    return path;
}

uint64_t random_next(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    uint64_t bits = (*state ^ *state >> 32) * 0xd6e8feb86659fd93U;
    return bits ^ bits >> 32;
}

float random_float(uint64_t *state)
{
    return (float)(random_next(state) >> 40) / (1 << 23) - 1;
}
