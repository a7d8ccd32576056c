/* What a model ships for conversations, as GGUF keys: its templates and its sampling defaults. */
#pragma once

#include "chat/template/source.h"
#include "format/gguf_writer.h"

void pack_templates(const struct chat_source *source, struct gguf_writer *writer);

/* Fails if a template mentions a special token that the two do not agree on. */
bool pack_check_templates(const struct chat_source *original, const struct chat_source *packed,
                          sl_error *error);

bool pack_sampling(const struct catalog *catalog, uint32_t vocab_size, struct gguf_writer *writer,
                   sl_error *error);
