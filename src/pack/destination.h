/* Where a pack may go. */
#pragma once

#include "sluice.h"

/* With `replace`, an existing GGUF file passes. No other file does, and so none of the checkpoint's. */
bool destination_check(const char *path, bool replace, sl_error *error);
