#include "base/arith.h"
#include "pack/form.h"

static const struct family *family_at(size_t index)
{
    static const struct family *const all[] = {&llama_family,  &mistral_family,   &qwen2_family,
                                               &qwen3_family,  &qwen3_moe_family, &granitemoe_family,
                                               &gemma3_family, &qwen3_5_family};
    return index < COUNT_OF(all) ? all[index] : NULL;
}

void sl_families(void (*visit)(void *context, const sl_family *family), void *context)
{
    const struct family *family;
    for (size_t i = 0; (family = family_at(i)); i++) {
        const struct form *form = form_find(family->model_type);
        const struct family *in_gguf = form ? form->written_as : family;
        visit(context, &(sl_family){family->model_type, in_gguf->architecture, form != NULL});
    }
}
