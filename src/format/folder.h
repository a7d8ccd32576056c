/* Working out what a folder holds: a checkpoint, one GGUF model, or only a tokenizer. */
#pragma once

#include "format/catalog.h"

/* Fills in an empty catalog. `named` is the safetensors file in the folder that the user named, or NULL. */
bool folder_read(struct catalog *catalog, const char *folder, const char *named, sl_error *error);
