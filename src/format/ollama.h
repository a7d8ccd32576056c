/* Ollama's converter has conventions of its own, mostly under the architectures' usual names. They are
 * translated to llama.cpp's as a file opens, so that nothing else needs to know of them. */
#pragma once

#include "format/catalog.h"

/* For a GGUF catalog whose tensors are not sorted yet. Files in llama.cpp's form stay as they are. */
bool ollama_translate(struct catalog *catalog, sl_error *error);
