/* What every C test includes. */
#pragma once

#include "sluice.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* Fails the test with the error's message unless `ok`. */
void assert_ok(bool ok, const sl_error *error);

/* Fails the test unless the call failed with this status, and a message that contains `words`. */
void assert_failed(bool ok, const sl_error *error, sl_status status, const char *words);

/* Setup and teardown that make *state the path of a fresh folder, in TMPDIR or the working folder. */
int folder_setup(void **state);
int folder_teardown(void **state);

/* With all that is in it. Returns zero if that worked. */
int remove_folder(const char *folder);

/* Writes a file in that folder. Returns its path, for the caller to free. */
char *write_file(const char *folder, const char *name, const void *bytes, size_t length);

/* A seeded stream of random bits. */
uint64_t random_next(uint64_t *state);

/* Uniform in [-1, 1). */
float random_float(uint64_t *state);
