/* GGUF, versions 2 and 3, in one file or split over several. */
#pragma once

#include "format/catalog.h"

/* Fills in an empty catalog from the model that `path` is all or any shard of. */
bool gguf_read(struct catalog *catalog, const char *path, sl_error *error);
