/* Rotary position embeddings (RoPE). Pair i of a head's columns is rotated by the angle position *
 * frequency[i], where frequency[i] = theta^(-2i / dims). The scalings for long contexts lower some of the
 * frequencies. */
#pragma once

#include "model/config.h"
#include "model/families/settings.h"

/* The object in config.json that describes RoPE, under its old or its new name; or NULL. */
json_object *rope_parameters_of(const struct settings *meta);

/* Reads a RoPE's scaling from `parameters`, which is such an object or NULL. For GGUF it reads the rope.*
 * keys. */
void configure_rope(struct settings *meta, json_object *parameters, uint32_t head_dim, struct rope *rope);

bool rope_equal(const struct rope *a, const struct rope *b);

/* Writes [dims / 2] frequencies, in radians per position. `is_short` picks between LongRoPE's lists. */
void rope_frequencies(const struct rope *rope, bool is_short, float *frequencies);

/* Writes one position's row for the device's `rope`: [2, dims / 2], the cosines and then the sines. */
void rope_cos_sin(const struct rope *rope, const float *frequencies, uint32_t position, float *cos_sin);
