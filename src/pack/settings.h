/* A description as GGUF keys, and the check that the keys give the description back. */
#pragma once

#include "format/gguf_writer.h"
#include "model/layout.h"
#include "pack/form.h"

/* Writes only what every reader honours. So a setting that some would pass over fails the check. */
bool pack_settings(const struct model_layout *layout, const struct form *form, struct gguf_writer *writer,
                   sl_error *error);

bool pack_check_settings(const struct model_config *original, const struct model_config *packed,
                         sl_error *error);

/* Whether the model reaches beyond a window that is written, but that llama.cpp ignores. */
bool pack_window_is_ignored(const struct model_config *config, const struct form *form);
