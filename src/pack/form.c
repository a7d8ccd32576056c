#include "pack/form.h"

#include "base/arith.h"
#include "format/unwritable.h"

#include <string.h>

static const struct form forms[] = {
    {&llama_family, FORM_ALL_BIASES | FORM_ROPE_DIVISORS},
    {&mistral_family, FORM_ROPE_DIVISORS},
    {&qwen2_family, FORM_QKV_BIASES},
    {&qwen3_family, 0},
    {&qwen3_moe_family, 0},
    {&granitemoe_family, FORM_MULTIPLIERS},
};

const struct form *form_find(const char *model_type)
{
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (strcmp(forms[i].family->model_type, model_type) == 0)
            return &forms[i];
    return NULL;
}

const struct form *form_of(const struct catalog *catalog, const struct description *description,
                           sl_error *error)
{
    const struct form *form = form_find(description->family);
    if (!form)
        error_set(error, SL_ERROR_UNSUPPORTED, "the family '%s'", description->family);
    else if (json_member(catalog->settings, "quantization_config") ||
             json_member(catalog->settings, "quantization"))
        error_set(error, SL_ERROR_UNSUPPORTED, "a quantized checkpoint");
    else
        return form;
    explain_unwritable(error);
    return NULL;
}
