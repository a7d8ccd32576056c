/* Finds stop strings in a text that grows. The one that is complete first counts, and of two that end
 * together the longer, so the result does not depend on how the text was cut up. */
#pragma once

#include "base/array.h"

/* Searches from *start. Returns the stop that it found there or later, and moves *start to it. With none it
 * returns NULL, and moves *start to the first stop that the text breaks off in, or to the text's end. */
const char *stops_search(const char *const *stops, size_t count, const struct string *text, size_t *start);
