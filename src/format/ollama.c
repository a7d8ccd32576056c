#include "format/ollama.h"

#include "base/arith.h"
#include "base/path.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ARCHITECTURE "general.architecture"
#define TOKENIZER(name) "tokenizer.ggml." name

/* Running out of memory sticks, so a translation goes on without checking. */
struct translation {
    struct catalog *catalog;
    const char *architecture;
    sl_error *error;
    bool failed;
};

struct key {
    char text[96];
};

/* The key of one of the architecture's settings. */
static struct key own(const struct translation *t, const char *name)
{
    struct key key;
    snprintf(key.text, sizeof key.text, "%s.%s", t->architecture, name);
    return key;
}

static json_object *get(const struct translation *t, const char *key)
{
    return json_member(t->catalog->settings, key);
}

/* Zero when it is absent. */
static double own_number(const struct translation *t, const char *name)
{
    return json_object_get_double(get(t, own(t, name).text));
}

static bool says(const struct translation *t, const char *key, const char *text)
{
    const char *value = json_string(t->catalog->settings, key);
    return value && strcmp(value, text) == 0;
}

/* Takes `value` over. */
static void set(struct translation *t, const char *key, json_object *value)
{
    t->failed |= !json_add(t->catalog->settings, key, value, t->error);
}

static void set_if_absent(struct translation *t, const char *key, json_object *value)
{
    if (get(t, key))
        json_object_put(value);
    else
        set(t, key, value);
}

static void drop_own(struct translation *t, const char *name)
{
    json_object_object_del(t->catalog->settings, own(t, name).text);
}

static void alias_own(struct translation *t, const char *theirs, const char *usual)
{
    json_object *value = get(t, own(t, theirs).text);
    if (value)
        set_if_absent(t, own(t, usual).text, json_object_get(value));
}

static void rename_architecture(struct translation *t, const char *usual)
{
    struct key prefix = own(t, "");
    size_t length = strlen(prefix.text);
    t->architecture = usual;
    json_object *renamed = json_object_new_object();
    if (!renamed) {
        t->failed = !FAIL_MEMORY(t->error);
        return;
    }
    json_object_iter member;
    json_object_object_foreachC(t->catalog->settings, member)
    {
        struct key key = own(t, strncmp(member.key, prefix.text, length) == 0 ? member.key + length : "");
        bool is_own = !path_ends_with(key.text, ".");
        t->failed |=
            !json_add(renamed, is_own ? key.text : member.key, json_object_get(member.val), t->error);
    }
    json_object_put(t->catalog->settings);
    t->catalog->settings = renamed;
    set(t, ARCHITECTURE, json_object_new_string(usual));
}

/* What follows "blk.N." in the name of a layer's tensor, and all of any other's. */
static const char *role_of(const struct tensor *tensor)
{
    const char *dot = strncmp(tensor->name, "blk.", 4) == 0 ? strchr(tensor->name + 4, '.') : NULL;
    return dot ? dot + 1 : tensor->name;
}

static const struct tensor *first_with_role(const struct translation *t, const char *role)
{
    for (size_t i = 0; i < t->catalog->tensor_count; i++)
        if (strcmp(role_of(&t->catalog->tensors[i]), role) == 0)
            return &t->catalog->tensors[i];
    return NULL;
}

/* Renames "theirs", "theirs.weight" and "theirs.bias" in every layer. */
static void rename_tensors(struct translation *t, const char *theirs, const char *usual)
{
    size_t length = strlen(theirs);
    for (size_t i = 0; i < t->catalog->tensor_count && !t->failed; i++) {
        struct tensor *tensor = &t->catalog->tensors[i];
        const char *role = role_of(tensor),
                   *ending = strncmp(role, theirs, length) == 0 ? role + length : NULL;
        if (!ending || (*ending && strcmp(ending, ".weight") != 0 && strcmp(ending, ".bias") != 0) ||
            strcmp(role, usual) == 0)
            continue;
        char *name =
            string_format(t->error, "%.*s%s%s", (int)(role - tensor->name), tensor->name, usual, ending);
        t->failed = !name;
        if (name) {
            free((char *)tensor->name);
            tensor->name = name;
        }
    }
}

/* For a width that the file leaves out or misstates. */
static void set_own_to_rows(struct translation *t, const char *name, const char *role)
{
    const struct tensor *tensor = first_with_role(t, role);
    if (tensor && tensor->rank > 1)
        set(t, own(t, name).text, json_object_new_uint64(tensor->shape[tensor->rank - 2]));
}

/* llama.cpp's converter puts the vision tower in a file of its own. */
static bool has_vision_tower(const struct translation *t)
{
    for (size_t i = 0; i < t->catalog->tensor_count; i++)
        if (strncmp(t->catalog->tensors[i].name, "v.", 2) == 0 ||
            strncmp(t->catalog->tensors[i].name, "mm.", 3) == 0)
            return true;
    return own_number(t, "vision.block_count") || own_number(t, "mm.tokens_per_image");
}

static void translate_gemma3(struct translation *t)
{
    enum { STRETCHED_CONTEXT = 131072, STRETCH = 8, STRAY_LOGIT_CAP = 30 };
    if (!has_vision_tower(t) && !own_number(t, "rope.local.freq_base") &&
        !own_number(t, "rope.global.freq_base") && own_number(t, "attention.layer_norm_rms_epsilon") &&
        !get(t, TOKENIZER("add_padding_token")) && !get(t, TOKENIZER("add_unknown_token")))
        return;
    alias_own(t, "rope.global.freq_base", "rope.freq_base");
    alias_own(t, "rope.local.freq_base", "rope.freq_base_swa");
    alias_own(t, "rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast");
    alias_own(t, "rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow");
    set_if_absent(t, TOKENIZER("add_space_prefix"), json_object_new_boolean(false));

    /* Google's models have a window. Others that share the architecture state their settings in full. */
    double context = own_number(t, "context_length");
    if (own_number(t, "attention.sliding_window") >= context)
        return;
    /* The 4B, 12B and 27B models have linear scaling. Their first files understate the context. */
    double layers = own_number(t, "block_count");
    if (context >= STRETCHED_CONTEXT || layers == 34 || layers == 48 || layers == 62) {
        set_if_absent(t, own(t, "rope.scaling.type").text, json_object_new_string("linear"));
        set_if_absent(t, own(t, "rope.scaling.factor").text, json_object_new_int(STRETCH));
    }
    /* The converter wrote Gemma 2's cap for the 1B model, which has none. */
    if (own_number(t, "final_logit_softcapping") == STRAY_LOGIT_CAP)
        drop_own(t, "final_logit_softcapping");
}

static void translate_gemma4(struct translation *t)
{
    rename_tensors(t, "ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale");
    if (!says(t, TOKENIZER("model"), "llama"))
        return;
    /* The scores are only the tokens' numbers, and the merges decide. */
    set(t, TOKENIZER("model"), json_object_new_string("gemma4"));
    set(t, TOKENIZER("add_bos_token"), json_object_new_boolean(true));
}

static void translate_glm4_moe_lite(struct translation *t)
{
    rename_architecture(t, "deepseek2");
    /* These two hold the latent's sizes, and the usual keys hold the heads', as in llama.cpp's old files. */
    drop_own(t, "attention.key_length_mla");
    drop_own(t, "attention.value_length_mla");
    set(t, TOKENIZER("pre"), json_object_new_string("glm4"));
}

static void translate_gpt_oss(struct translation *t)
{
    rename_architecture(t, "gpt-oss");
    rename_tensors(t, "attn_out", "attn_output");
    rename_tensors(t, "ffn_norm", "post_attention_norm");
    set_own_to_rows(t, "feed_forward_length", "ffn_gate_exps.weight");
    set_own_to_rows(t, "expert_feed_forward_length", "ffn_gate_exps.weight");
    set_if_absent(t, own(t, "rope.scaling.type").text, json_object_new_string("yarn"));
    set(t, TOKENIZER("pre"), json_object_new_string("gpt-4o"));
}

static void translate_lfm2(struct translation *t)
{
    if (!first_with_role(t, "output_norm.weight") || first_with_role(t, "token_embd_norm.weight"))
        return;
    rename_tensors(t, "output_norm", "token_embd_norm");
    set_own_to_rows(t, "feed_forward_length", "ffn_gate.weight");
    set(t, TOKENIZER("pre"), json_object_new_string("lfm2"));
}

/* Early files of Llama 3 do not name its pre-tokenizer. No other Llama's BOS has this id. */
static void translate_llama(struct translation *t)
{
    enum { LLAMA3_BOS = 128000 };
    bool named =
        get(t, TOKENIZER("pre")) && !says(t, TOKENIZER("pre"), "default") && !says(t, TOKENIZER("pre"), "");
    if (!named && json_object_get_int64(get(t, TOKENIZER("bos_token_id"))) == LLAMA3_BOS)
        set(t, TOKENIZER("pre"), json_object_new_string("llama-bpe"));
}

static void translate_nemotron(struct translation *t)
{
    set_own_to_rows(t, "moe_latent_size", "ffn_latent_in.weight");
    rename_tensors(t, "ffn_latent_in", "ffn_latent_down");
    rename_tensors(t, "ffn_latent_out", "ffn_latent_up");
}

static void translate_nemotron_omni(struct translation *t)
{
    rename_architecture(t, own_number(t, "expert_count") ? "nemotron_h_moe" : "nemotron_h");
    translate_nemotron(t);
}

static void translate_qwen3_moe(struct translation *t)
{
    alias_own(t, "norm_top_k_prob", "expert_weights_norm");
}

static void translate_qwen3_5(struct translation *t)
{
    rename_tensors(t, "ssm_dt", "ssm_dt.bias");
}

static void translate_qwen3_5_moe(struct translation *t)
{
    translate_qwen3_5(t);
    drop_own(t, "feed_forward_length"); /* zero, since no layer has an MLP */
}

static const struct {
    const char *architecture;
    void (*translate)(struct translation *t);
} translators[] = {
    {"gemma3", translate_gemma3},
    {"gemma4", translate_gemma4},
    {"glm4moelite", translate_glm4_moe_lite},
    {"gptoss", translate_gpt_oss},
    {"lfm2", translate_lfm2},
    {"lfm2moe", translate_lfm2},
    {"llama", translate_llama},
    {"nemotron_h_moe", translate_nemotron},
    {"nemotron_h_omni", translate_nemotron_omni},
    {"qwen35", translate_qwen3_5},
    {"qwen35moe", translate_qwen3_5_moe},
    {"qwen3moe", translate_qwen3_moe},
};

bool ollama_translate(struct catalog *catalog, sl_error *error)
{
    for (size_t i = 0; i < COUNT_OF(translators); i++) {
        struct translation t = {catalog, translators[i].architecture, .error = error};
        if (says(&t, ARCHITECTURE, t.architecture)) {
            translators[i].translate(&t);
            return !t.failed;
        }
    }
    return true;
}
