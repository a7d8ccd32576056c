#include "pack/form.h"

void sl_families(void (*visit)(void *context, const sl_family *family), void *context)
{
    const struct family *family;
    for (size_t i = 0; (family = family_at(i)); i++)
        visit(context,
              &(sl_family){family->model_type, family->architecture, form_find(family->model_type) != NULL});
}
