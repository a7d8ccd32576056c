/* Describing the models that are on this machine. */
#include "api/resolve.h"
#include "api/sized.h"
#include "hub/local.h"
#include "model/layout.h"
#include "sluice_discovery.h"
#include "spec/heads/head.h"

#include <string.h>

static uint64_t elements_of(const struct tensor *tensor)
{
    uint64_t elements = tensor != NULL;
    for (uint32_t i = 0; tensor && i < tensor->rank; i++)
        elements *= tensor->shape[i];
    return elements;
}

static void count_weights(const struct catalog *catalog, sl_listing *listing)
{
    uint64_t bytes[DTYPE_LIMIT + 1] = {0}, most = 0;
    for (const struct tensor *t = catalog->tensors; t < catalog->tensors + catalog->tensor_count; t++) {
        /* Scales and biases are tensors too, and no parameters. */
        listing->parameters += elements_of(t) - elements_of(t->scales) - elements_of(t->biases);
        bytes[t->type] += t->bytes;
        if (bytes[t->type] > most) {
            most = bytes[t->type];
            listing->type = t->type == DTYPE_UNSUPPORTED ? t->type_name : dtypes[t->type].name;
        }
    }
    listing->bytes = catalog_file_bytes(catalog);
}

static bool describe_model(const struct catalog *catalog, sl_listing *listing, sl_error *error)
{
    if (catalog->tensor_count)
        count_weights(catalog, listing);
    listing->head = head_recognized(catalog);
    struct model_layout *layout = listing->head ? NULL : layout_create(catalog, error);
    if (!layout)
        return listing->head;
    const struct model_config *cfg = &layout->config;
    listing->family = cfg->family;
    listing->experts = cfg->moe.experts;
    listing->active_experts = cfg->moe.active_experts;
    listing->context_window = cfg->max_positions;
    layout_free(layout);
    return true;
}

/* The listing has the name and the path already. */
static const char *without_subject(const char *message, const char *subject)
{
    size_t length = strlen(subject);
    if (strncmp(message, subject, length) != 0 || !strchr(": ", message[length]))
        return message;
    return message + length + strspn(message + length, ": ");
}

bool sl_models_within(uint64_t room, void (*visit)(void *context, const sl_listing *listing), void *context,
                      const sl_observer *given, sl_error *error)
{
    sl_observer observer = SL_OBSERVER_INIT;
    struct finds finds = {0};
    bool ok = api_adopt(&observer, given, "sl_observer", error) && local_list(&finds, &observer, error);
    for (size_t i = 0; ok && i < finds.count; i++) {
        const struct find *find = &finds.items[i];
        sl_listing listing = {find->name, find->source, find->path, .problem = find->problem};
        sl_error cause;
        struct catalog *catalog =
            find->problem ? NULL : api_catalog(find->name, find->path, NULL, room, &cause);
        if (!find->problem && !(catalog && describe_model(catalog, &listing, &cause)))
            listing.problem = without_subject(without_subject(cause.message, find->path), find->name);
        visit(context, &listing);
        catalog_close(catalog);
    }
    local_free(&finds);
    return ok;
}

bool sl_models(void (*visit)(void *context, const sl_listing *listing), void *context,
               const sl_observer *observer, sl_error *error)
{
    return sl_models_within(0, visit, context, observer, error);
}
