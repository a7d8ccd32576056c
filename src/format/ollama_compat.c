/* Ollama's converter writes GGUF with keys and tensor names of its own, mostly under the same architecture
 * names as llama.cpp's. They are translated to llama.cpp's when a file opens, so that no other code needs to
 * know of them. A translation leaves a file from llama.cpp's converter unchanged. */
#include "format/builder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ARCHITECTURE "general.architecture"
#define TOKENIZER(name) "tokenizer.ggml." name

struct ollama_fixup {
    struct catalog *catalog;
    const char *architecture;
    sl_error *error;
    bool failed; /* memory ran out; checked once, at the end */
};

/* Returns the key "ARCHITECTURE.name". Below, a `key` is a whole key, and a `name` lacks this prefix. */
static struct phrase arch_key(const struct ollama_fixup *t, const char *name)
{
    return phrase("%s.%s", t->architecture, name);
}

static json_object *get(const struct ollama_fixup *t, const char *key)
{
    return json_member(t->catalog->settings, key);
}

/* Returns 0 if the key is absent. */
static double get_number(const struct ollama_fixup *t, const char *name)
{
    return json_object_get_double(get(t, arch_key(t, name).text));
}

static bool equals(const struct ollama_fixup *t, const char *key, const char *text)
{
    return text_equals(json_string(t->catalog->settings, key), text);
}

/* Takes ownership of `value`. */
static void set(struct ollama_fixup *t, const char *key, json_object *value)
{
    t->failed |= !json_add(t->catalog->settings, key, value, t->error);
}

static void set_if_absent(struct ollama_fixup *t, const char *key, json_object *value)
{
    if (get(t, key))
        json_object_put(value);
    else
        set(t, key, value);
}

static void remove_key(struct ollama_fixup *t, const char *name)
{
    json_object_object_del(t->catalog->settings, arch_key(t, name).text);
}

/* Copies one of the architecture's settings to another name, unless that is already set. */
static void copy_key(struct ollama_fixup *t, const char *from, const char *to)
{
    json_object *value = get(t, arch_key(t, from).text);
    if (value)
        set_if_absent(t, arch_key(t, to).text, json_object_get(value));
}

static void rename_architecture(struct ollama_fixup *t, const char *to)
{
    struct phrase prefix = arch_key(t, "");
    size_t length = strlen(prefix.text);
    t->architecture = to;
    json_object *renamed = json_object_new_object();
    if (!renamed) {
        error_set(t->error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
        t->failed = true;
        return;
    }
    json_object_iter member;
    json_object_object_foreachC(t->catalog->settings, member)
    {
        bool has_prefix = strncmp(member.key, prefix.text, length) == 0;
        struct phrase key = arch_key(t, has_prefix ? member.key + length : "");
        t->failed |=
            !json_add(renamed, has_prefix ? key.text : member.key, json_object_get(member.val), t->error);
    }
    json_object_put(t->catalog->settings);
    t->catalog->settings = renamed;
    set(t, ARCHITECTURE, json_object_new_string(to));
}

/* Returns the tensor's name without its "blk.N." prefix, if it has one. */
static const char *role_of(const struct tensor *tensor)
{
    const char *dot = text_starts_with(tensor->name, "blk.") ? strchr(tensor->name + 4, '.') : NULL;
    return dot ? dot + 1 : tensor->name;
}

static const struct tensor *first_with_role(const struct ollama_fixup *t, const char *role)
{
    for (size_t i = 0; i < t->catalog->tensor_count; i++)
        if (strcmp(role_of(&t->catalog->tensors[i]), role) == 0)
            return &t->catalog->tensors[i];
    return NULL;
}

/* Renames the tensors FROM, FROM.weight and FROM.bias in every layer. */
static void rename_tensors(struct ollama_fixup *t, const char *from, const char *to)
{
    size_t length = strlen(from);
    for (size_t i = 0; i < t->catalog->tensor_count && !t->failed; i++) {
        struct tensor *tensor = &t->catalog->tensors[i];
        const char *role = role_of(tensor);
        if (strncmp(role, from, length) != 0 || strcmp(role, to) == 0)
            continue;
        const char *ending = role + length;
        if (*ending && strcmp(ending, ".weight") != 0 && strcmp(ending, ".bias") != 0)
            continue;
        char *name =
            string_format(t->error, "%.*s%s%s", (int)(role - tensor->name), tensor->name, to, ending);
        t->failed = !name;
        if (name) {
            free((char *)tensor->name);
            tensor->name = name;
        }
    }
}

/* Sets a size that the file omits or misstates to the row count of a tensor. */
static void set_from_rows(struct ollama_fixup *t, const char *name, const char *role)
{
    const struct tensor *tensor = first_with_role(t, role);
    if (tensor && tensor->rank > 1)
        set(t, arch_key(t, name).text, json_object_new_uint64(tensor->shape[tensor->rank - 2]));
}

/* A vision tower marks a file as Ollama's, because llama.cpp's converter puts it in a separate file. */
static bool has_vision_tower(const struct ollama_fixup *t)
{
    for (size_t i = 0; i < t->catalog->tensor_count; i++)
        if (text_starts_with(t->catalog->tensors[i].name, "v.") ||
            text_starts_with(t->catalog->tensors[i].name, "mm."))
            return true;
    return get_number(t, "vision.block_count") || get_number(t, "mm.tokens_per_image");
}

static void translate_gemma3(struct ollama_fixup *t)
{
    enum { SCALED_CONTEXT = 131072, ROPE_FACTOR = 8, GEMMA2_SOFTCAP = 30 };
    bool from_ollama = has_vision_tower(t) || get_number(t, "rope.local.freq_base") ||
                       get_number(t, "rope.global.freq_base") ||
                       !get_number(t, "attention.layer_norm_rms_epsilon") ||
                       get(t, TOKENIZER("add_padding_token")) || get(t, TOKENIZER("add_unknown_token"));
    if (!from_ollama)
        return;
    copy_key(t, "rope.global.freq_base", "rope.freq_base");
    copy_key(t, "rope.local.freq_base", "rope.freq_base_swa");
    copy_key(t, "rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast");
    copy_key(t, "rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow");
    set_if_absent(t, TOKENIZER("add_space_prefix"), json_object_new_boolean(false));

    /* The rest is for Google's models, which have a sliding window. Others state their settings in full. */
    double context = get_number(t, "context_length");
    if (get_number(t, "attention.sliding_window") >= context)
        return;
    /* The 4B, 12B and 27B models use linear RoPE scaling. Their earliest files understate the context
     * length, so they are also recognized by their layer count. */
    double layers = get_number(t, "block_count");
    if (context >= SCALED_CONTEXT || layers == 34 || layers == 48 || layers == 62) {
        set_if_absent(t, arch_key(t, "rope.scaling.type").text, json_object_new_string("linear"));
        set_if_absent(t, arch_key(t, "rope.scaling.factor").text, json_object_new_int(ROPE_FACTOR));
    }
    /* The converter wrote Gemma 2's logit softcap for the 1B model, which has none. */
    if (get_number(t, "final_logit_softcapping") == GEMMA2_SOFTCAP)
        remove_key(t, "final_logit_softcapping");
}

static void translate_gemma4(struct ollama_fixup *t)
{
    rename_tensors(t, "ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale");
    if (!equals(t, TOKENIZER("model"), "llama"))
        return;
    /* The vocabulary is BPE, though it is labelled SentencePiece: its scores are only the token ids. */
    set(t, TOKENIZER("model"), json_object_new_string("gemma4"));
    set(t, TOKENIZER("add_bos_token"), json_object_new_boolean(true));
}

static void translate_glm4_moe_lite(struct ollama_fixup *t)
{
    rename_architecture(t, "deepseek2");
    /* Ollama puts the MLA latent sizes in these two keys, and the head sizes in key_length and value_length.
     * Without the two, the file reads like llama.cpp's older ones. */
    remove_key(t, "attention.key_length_mla");
    remove_key(t, "attention.value_length_mla");
    set(t, TOKENIZER("pre"), json_object_new_string("glm4"));
}

static void translate_gpt_oss(struct ollama_fixup *t)
{
    rename_architecture(t, "gpt-oss");
    rename_tensors(t, "attn_out", "attn_output");
    rename_tensors(t, "ffn_norm", "post_attention_norm");
    set_from_rows(t, "feed_forward_length", "ffn_gate_exps.weight");
    set_from_rows(t, "expert_feed_forward_length", "ffn_gate_exps.weight");
    set_if_absent(t, arch_key(t, "rope.scaling.type").text, json_object_new_string("yarn"));
    set(t, TOKENIZER("pre"), json_object_new_string("gpt-4o"));
}

static void translate_lfm2(struct ollama_fixup *t)
{
    if (!first_with_role(t, "output_norm.weight") || first_with_role(t, "token_embd_norm.weight"))
        return;
    rename_tensors(t, "output_norm", "token_embd_norm");
    set_from_rows(t, "feed_forward_length", "ffn_gate.weight");
    set(t, TOKENIZER("pre"), json_object_new_string("lfm2"));
}

/* Early files of Llama 3 do not name its pre-tokenizer. The BOS id tells them from other Llamas. */
static void translate_llama(struct ollama_fixup *t)
{
    enum { LLAMA3_BOS = 128000 };
    bool named = get(t, TOKENIZER("pre")) && !equals(t, TOKENIZER("pre"), "default") &&
                 !equals(t, TOKENIZER("pre"), "");
    if (!named && json_object_get_int64(get(t, TOKENIZER("bos_token_id"))) == LLAMA3_BOS)
        set(t, TOKENIZER("pre"), json_object_new_string("llama-bpe"));
}

static void translate_nemotron(struct ollama_fixup *t)
{
    if (equals(t, ARCHITECTURE, "nemotron_h_omni"))
        rename_architecture(t, get_number(t, "expert_count") ? "nemotron_h_moe" : "nemotron_h");
    set_from_rows(t, "moe_latent_size", "ffn_latent_in.weight");
    rename_tensors(t, "ffn_latent_in", "ffn_latent_down");
    rename_tensors(t, "ffn_latent_out", "ffn_latent_up");
}

static void translate_qwen3_moe(struct ollama_fixup *t)
{
    copy_key(t, "norm_top_k_prob", "expert_weights_norm");
}

static void translate_qwen3_5(struct ollama_fixup *t)
{
    rename_tensors(t, "ssm_dt", "ssm_dt.bias");
    if (equals(t, ARCHITECTURE, "qwen35moe")) /* Ollama writes 0 here, since no layer has a dense MLP */
        remove_key(t, "feed_forward_length");
}

static const struct {
    const char *architecture;
    void (*translate)(struct ollama_fixup *t);
} translators[] = {
    {"gemma3", translate_gemma3},
    {"gemma4", translate_gemma4},
    {"glm4moelite", translate_glm4_moe_lite},
    {"gptoss", translate_gpt_oss},
    {"lfm2", translate_lfm2},
    {"lfm2moe", translate_lfm2},
    {"llama", translate_llama},
    {"nemotron_h_moe", translate_nemotron},
    {"nemotron_h_omni", translate_nemotron},
    {"qwen35", translate_qwen3_5},
    {"qwen35moe", translate_qwen3_5},
    {"qwen3moe", translate_qwen3_moe},
};

bool ollama_translate(struct catalog *catalog, sl_error *error)
{
    for (size_t i = 0; i < COUNT_OF(translators); i++) {
        struct ollama_fixup t = {
            .catalog = catalog, .architecture = translators[i].architecture, .error = error};
        if (equals(&t, ARCHITECTURE, t.architecture)) {
            translators[i].translate(&t);
            return !t.failed;
        }
    }
    return true;
}
