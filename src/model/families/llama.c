/* Llama, and Mistral, which GGUF files call Llama too. */
#include "model/families/family.h"

static void describe_llama(struct settings *settings, struct description *d)
{
    /* The converter reorders each head's rows so that RoPE pairs neighbours. */
    if (settings->architecture)
        d->pairing = PAIRING_NEIGHBOURS;
    describe_window(d, settings_count(settings, NULL, "attention.sliding_window", 0), 0);
}

const struct family llama_family = {"llama", "llama", {.context = 2048}, describe_llama};

static void describe_mistral(struct settings *settings, struct description *d)
{
    /* Null switches the window off, but leaving it out does not. */
    bool given = json_object_object_get_ex(settings->object, "sliding_window", NULL);
    describe_window(d, given ? settings_count(settings, "sliding_window", NULL, 0) : 4096, 0);
    if (d->window)
        describe_layer_types(settings, d, "sliding_attention", UINT32_MAX);
}

const struct family mistral_family = {"mistral", NULL, {.context = 131072, .kv_heads = 8}, describe_mistral};
