/* Reading a model's settings, by their name in config.json and their name in GGUF after the architecture's
 * prefix. Either name may be NULL. The first problem sticks, so a family reads on without checking. */
#pragma once

#include "format/catalog.h"

struct settings {
    const struct catalog *catalog;
    json_object *object;      /* where keys are looked up */
    const char *architecture; /* NULL for config.json */
    sl_error *error;
    bool failed;
    uint32_t layer; /* the one that is being configured */
};

/* As a fallback, makes a missing setting an error. */
#define REQUIRED (-1)

/* NULL when absent or null. */
json_object *settings_find(const struct settings *settings, const char *json_key, const char *gguf_key);

/* A count may be zero only if its fallback is. The second function always lets it be. */
uint32_t settings_count(struct settings *settings, const char *json_key, const char *gguf_key,
                        int64_t fallback);
uint32_t settings_count_or_zero(struct settings *settings, const char *json_key, const char *gguf_key,
                                uint32_t fallback);
/* For the counts that GGUF may list layer by layer. It takes the first from settings->layer on that is not
 * zero. */
uint32_t settings_layer_count(struct settings *settings, const char *json_key, const char *gguf_key,
                              int64_t fallback);
/* Fails if there is such a list, and it does not give this layer the count that it runs with. */
void settings_expect_in_layer(struct settings *settings, const char *gguf_key, uint32_t count);
/* Whether GGUF's count for this layer is above zero, or its flag is true. */
bool settings_layer_has(const struct settings *settings, const char *gguf_key);
/* Whether config.json has a list of layers under this key, with this layer in it. */
bool settings_lists_layer(const struct settings *settings, const char *json_key);

double settings_positive(struct settings *settings, const char *json_key, const char *gguf_key,
                         double fallback);
bool settings_flag(struct settings *settings, const char *json_key, const char *gguf_key, bool fallback);
const char *settings_text(struct settings *settings, const char *json_key, const char *gguf_key,
                          const char *fallback);

/* Fails if this setting is there, and is not false or zero. */
void settings_refuse(struct settings *settings, const char *json_key, const char *gguf_key);

/* The model makes no sense, or needs something that is not implemented. The text completes "PATH: ". */
__attribute__((format(printf, 2, 3))) void settings_damaged(struct settings *settings, const char *format,
                                                            ...);
__attribute__((format(printf, 2, 3))) void settings_unsupported(struct settings *settings, const char *format,
                                                                ...);
