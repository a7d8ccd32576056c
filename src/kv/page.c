#include "kv/page.h"

#include "kv/aux_hidden.h"
#include "model/blocks/recurrent.h"

#include <stdlib.h>

uint64_t page_bytes(const struct model_layout *layout, unsigned kind)
{
    if (kind == PAGE_AUX_HIDDEN)
        return PAGE_TOKENS * aux_hidden_slot_bytes(layout);
    return kind == PAGE_STATE ? layout->recurrent_layers * recurrent_state_bytes(&layout->config)
                              : layout->page_bytes[kind];
}

static uint64_t kv_cost(const struct model *model, unsigned kind)
{
    return kind >= ATTN_KINDS ? 0 : ledger_cost(page_bytes(model->layout, kind));
}

struct page *page_create(struct model *model, unsigned kind, sl_error *error)
{
    struct page *page = allocate(1, sizeof *page, error);
    buffer *data =
        page ? model->device->allocate(model->device, page_bytes(model->layout, kind), error) : NULL;
    if (!data) {
        free(page);
        return NULL;
    }
    *page = (struct page){data, 1, kind};
    model->kv_bytes += kv_cost(model, kind);
    return page;
}

void page_release(struct model *model, struct page *page)
{
    if (!page || --page->holders)
        return;
    model->device->release(model->device, page->data, page_bytes(model->layout, page->kind));
    model->kv_bytes -= kv_cost(model, page->kind);
    free(page);
}
