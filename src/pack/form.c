#include "pack/form.h"

#include "base/arith.h"
#include "format/unwritable.h"

#include <string.h>

enum {
    DEEPSEEK = FORM_PARTIAL_ROPE | FORM_ROUTER_SETTINGS,
    GEMMA4 = FORM_WINDOWS | FORM_ROPE_DIVISORS | FORM_FUSED_EXPERTS,
    GLM = FORM_QKV_BIASES | FORM_PARTIAL_ROPE,
};

static const struct form forms[] = {
    {&deepseek_v2_family, DEEPSEEK, put_deepseek},
    {&deepseek_v3_family, DEEPSEEK, put_deepseek},
    {&ernie4_5_family, 0, NULL},
    {&gemma3_family, FORM_WINDOWS, NULL},
    {&gemma4_family, GEMMA4, put_gemma4},
    {&gemma4_unified_family, GEMMA4, put_gemma4},
    {&glm_family, GLM, NULL},
    {&glm4_family, GLM, NULL},
    {&glm4_moe_family, GLM | FORM_ROUTER_SETTINGS, NULL},
    {&glm4_moe_lite_family, DEEPSEEK, put_deepseek},
    {&gpt_oss_family, FORM_ALL_BIASES | FORM_WINDOWS | FORM_OWN_OUTPUT, NULL},
    {&granitemoe_family, FORM_MULTIPLIERS, NULL},
    {&hunyuan_family, 0, NULL},
    {&internlm3_family, 0, NULL},
    {&kimi_k2_family, DEEPSEEK, put_deepseek},
    {&kimi_k25_family, DEEPSEEK, put_deepseek},
    {&lfm2_family, 0, put_lfm2},
    {&lfm2_moe_family, 0, put_lfm2},
    {&lfm2_vl_family, 0, put_lfm2},
    {&llama_family, FORM_ALL_BIASES | FORM_ROPE_DIVISORS, NULL},
    {&mimo_family, FORM_QKV_BIASES, NULL},
    {&mistral_family, FORM_ROPE_DIVISORS, NULL},
    {&mixtral_family, FORM_ROPE_DIVISORS, NULL},
    {&nemotron_h_family, FORM_DENSE_ONLY, put_nemotron},
    {&nemotron_h_moe_family, FORM_ROUTER_SETTINGS, put_nemotron},
    {&olmo2_family, FORM_OWN_OUTPUT, NULL},
    {&olmoe_family, FORM_OWN_OUTPUT, NULL},
    {&phi3_family, FORM_FUSED_ATTENTION | FORM_LONG_ROPE | FORM_PARTIAL_ROPE, NULL},
    {&qwen2_family, FORM_QKV_BIASES, NULL},
    {&qwen3_family, 0, NULL},
    {&qwen3_moe_family, 0, NULL},
    {&qwen3_5_family, FORM_PARTIAL_ROPE, put_qwen3_5},
    {&qwen3_5_moe_family, FORM_PARTIAL_ROPE, put_qwen3_5},
    {&seed_oss_family, FORM_QKV_BIASES, NULL},
    {&youtu_family, DEEPSEEK, put_deepseek},
    {&youtu_llm_family, DEEPSEEK, put_deepseek},
};

static const struct form *find(const char *model_type, bool has_experts)
{
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (strcmp(forms[i].family->model_type, model_type) == 0 &&
            !(has_experts && forms[i].takes & FORM_DENSE_ONLY))
            return &forms[i];
    return NULL;
}

const struct form *form_find(const char *model_type)
{
    return find(model_type, false);
}

const struct form *form_of(const struct model_config *config, sl_error *error)
{
    const struct form *form = find(config->family, config->moe.experts);
    if (!form)
        (void)UNWRITABLE(error, "the family '%s'", config->family);
    return form;
}
