/* The keys that only one architecture has. Each of these may refuse the model. */
#pragma once

#include "format/gguf_writer.h"
#include "model/config.h"

typedef bool own_keys(const struct model_config *config, struct gguf_writer *writer, sl_error *error);

own_keys put_deepseek, put_gemma4, put_lfm2, put_nemotron, put_qwen3_5;
