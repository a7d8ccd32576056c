/* The tokens that a model must never pick, such as Gemma 4's markers for images and sound. */
#include "sample/sampler.h"

#include <stdlib.h>

static bool read_ids(const struct catalog *catalog, struct tokens *out, sl_error *error)
{
    struct catalog_array array;
    json_object *config = NULL;
    if (!catalog_read_array(catalog, "tokenizer.ggml.suppress_tokens", CATALOG_INTEGERS, &array, error))
        return false;
    *out = (struct tokens){array.integers, array.count, array.count};
    bool ok = catalog_read_json(catalog, "generation_config.json", &config, error);
    json_object *list = json_member(config, "suppress_tokens");
    for (size_t i = 0; ok && i < json_length(list); i++) {
        json_object *id = json_object_array_get_idx(list, i);
        ok = !json_object_is_type(id, json_type_int) || ARRAY_PUSH(out, json_object_get_int(id), error);
    }
    json_object_put(config);
    return ok;
}

static int compare(const void *left, const void *right)
{
    sl_token a = *(const sl_token *)left, b = *(const sl_token *)right;
    return (a > b) - (a < b);
}

bool suppression_load(const struct catalog *catalog, uint32_t vocab_size, struct tokens *out, sl_error *error)
{
    if (!read_ids(catalog, out, error))
        return false;
    if (!out->count)
        return true;
    qsort(out->items, out->count, sizeof *out->items, compare);
    size_t kept = 0;
    for (size_t i = 0; i < out->count; i++)
        if ((uint32_t)out->items[i] < vocab_size && (!kept || out->items[kept - 1] != out->items[i]))
            out->items[kept++] = out->items[i];
    out->count = kept;
    return kept < vocab_size ||
           FAIL(error, SL_ERROR_FORMAT, "%s suppresses every token; download the model again", catalog->path);
}

bool suppression_covers(const struct tokens *suppressed, sl_token token)
{
    return suppressed->count && bsearch(&token, suppressed->items, suppressed->count, sizeof token, compare);
}
