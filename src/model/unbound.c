#include "model/unbound.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* NULL unless the text starts so. */
static const char *after(const char *text, const char *start)
{
    return text && strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

static bool has_any(const char *name, const char *const *words)
{
    while (*words && !strstr(name, *words))
        words++;
    return *words != NULL;
}

/* RoPE's tables follow from the settings. The scales are for rounding activations, keys and values to 8 bits
 * with a fixed step, and Sluice chooses its own steps. */
static const char *const idle_anywhere[] = {".inv_freq",        ".cos_cached", ".sin_cached", ".input_scale",
                                            "activation_scale", ".k_scale",    ".v_scale",    ".kv_scale",
                                            "._extra_state",    NULL};

/* The towers that take in images and sound, and the layers that predict later tokens. */
static bool is_beside_text_model(const char *name)
{
    static const char *const words[] = {"vision", "visual", "audio", "projector", "mtp", NULL};
    return has_any(name, words) || after(name, "v.") || after(name, "a.") || after(name, "mm.");
}

static bool is_idle(const struct binder *binder, const char *name)
{
    const struct model_layout *layout = binder->layout;
    const char *inner = after(name, binder->names.prefix);
    const char *layer = after(inner, layout->catalog->format == FORMAT_GGUF ? "blk." : "layers.");
    if (has_any(name, idle_anywhere))
        return true;
    /* Layers that predict later tokens may be numbered on from the last that runs. */
    if (layer && isdigit((unsigned char)*layer))
        return strtoull(layer, NULL, 10) >= stored_layer_count(binder->config);
    return is_beside_text_model(name) || (layout->output_is_embedding && after(inner, "lm_head.weight"));
}

void unbound_refuse(struct binder *binder)
{
    const struct catalog *catalog = binder->layout->catalog;
    for (size_t i = 0; i < catalog->tensor_count && !binder->failed; i++) {
        const struct tensor *tensor = &catalog->tensors[i];
        if (bind_has_taken(binder, tensor) || is_idle(binder, tensor->name))
            continue;
        error_set(binder->error, SL_ERROR_UNSUPPORTED,
                  "%s: the tensor %.100s is not supported in the family '%s'; use a model without it",
                  catalog->path, tensor->name, binder->config->family);
        binder->failed = true;
    }
}
