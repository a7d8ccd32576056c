/* Taking in the caller's structs, which may come from an older or a newer header than the library's. */
#pragma once

#include "sluice.h"

/* Copies `given`, which may be NULL, over the defaults in `ours`. Both start with their size. */
bool api_adopt(void *ours, const void *given, const char *name, sl_error *error);
