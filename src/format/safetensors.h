/* One safetensors file: a length, a JSON table of tensors, then their bytes. */
#pragma once

#include "format/catalog.h"

/* Adds the file and its tensors to the catalog. */
bool safetensors_read(struct catalog *catalog, const char *path, sl_error *error);
