/* A description as GGUF keys, and the check that the keys give the description back. */
#pragma once

#include "format/gguf_writer.h"
#include "model/blueprint.h"
#include "pack/form.h"

/* Writes only what every reader honours. So a setting that some would pass over fails the check. */
void pack_settings(const struct blueprint *blueprint, const struct form *form, struct gguf_writer *writer);

bool pack_check_settings(const struct description *original, const struct description *packed,
                         sl_error *error);

/* GGUF has Llama 3's scaling as a tensor: what to divide each pair's frequency by. Returns how many there
 * are, which for another RoPE is none. */
uint32_t pack_rope_divisors(const struct rope *rope, float divisors[HEAD_SIZE_LIMIT / 2]);
