#include "spec/heads/binding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct prefix {
    char from[24];
    const char *to;
};

static int by_name(const void *left, const void *right)
{
    return strcmp(((const struct tensor *)left)->name, ((const struct tensor *)right)->name);
}

/* Takes the tensors that have one of the prefixes, and replaces the first that fits. */
static bool make_view(struct head_design *design, const struct catalog *catalog,
                      const struct prefix *prefixes, sl_error *error)
{
    struct catalog *view = &design->view;
    *view = *catalog;
    view->tensor_count = 0;
    view->tensors = allocate(catalog->tensor_count, sizeof *view->tensors, error);
    design->names = allocate(catalog->tensor_count, sizeof *design->names, error);
    if (!view->tensors || !design->names)
        return false;
    for (const struct tensor *t = catalog->tensors; t < catalog->tensors + catalog->tensor_count; t++) {
        const struct prefix *prefix = prefixes;
        while (prefix->to && strncmp(t->name, prefix->from, strlen(prefix->from)) != 0)
            prefix++;
        if (!prefix->to)
            continue;
        char *name = design->names[view->tensor_count];
        snprintf(name, NAME_LIMIT, "%s%s", prefix->to, t->name + strlen(prefix->from));
        view->tensors[view->tensor_count] = *t;
        view->tensors[view->tensor_count++].name = name;
    }
    qsort(view->tensors, view->tensor_count, sizeof *view->tensors, by_name);
    for (size_t i = 1; i < view->tensor_count; i++)
        if (by_name(&view->tensors[i - 1], &view->tensors[i]) == 0)
            return FAIL(error, SL_ERROR_FORMAT, "%s has the tensor %s twice; download the drafter again",
                        catalog->path, view->tensors[i].name);
    /* A block has several rows, and without VNNI, 8-bit weights take twice the multiplications for them. */
    return narrowing_init(&design->narrowing, view, DTYPE_Q5_0, error);
}

/* GGUF numbers the layer on from the model's last. */
static struct prefix built_in_prefix(const struct blueprint *target)
{
    if (target->catalog->format != FORMAT_GGUF)
        return (struct prefix){"mtp.", ""};
    struct prefix prefix = {.to = "blk.0."};
    snprintf(prefix.from, sizeof prefix.from, "blk.%u.", target->description.layer_count);
    return prefix;
}

bool head_built_in(const struct blueprint *target)
{
    char name[NAME_LIMIT];
    snprintf(name, sizeof name, "%s%s.weight", built_in_prefix(target).from,
             target->catalog->format == FORMAT_GGUF ? "nextn.eh_proj" : "fc");
    return catalog_find(target->catalog, name);
}

const struct layer *head_lender(const struct blueprint *target, enum reach reach)
{
    for (const struct layer *layer = target->layers + target->description.layer_count;
         layer-- > target->layers;)
        if (layer->is.blocks[MIXER] == BLOCK_ATTENTION && layer->is.reach == reach && !layer->is.borrows)
            return layer;
    return NULL;
}

bool head_choose_kv(struct head_design *design, sl_error *error)
{
    struct blueprint *blueprint = design->blueprint;
    const struct blueprint *target = design->target;
    if (!blueprint_choose_kv(blueprint, target->kv_bits, 0, error))
        return false;
    for (uint32_t i = 0; head_borrows_kv(design) && i < blueprint->description.layer_count; i++) {
        enum reach reach = blueprint->layers[i].is.reach;
        blueprint->layers[i].attention.page_offset = head_lender(target, reach)->attention.page_offset;
        blueprint->page_bytes[reach] = target->page_bytes[reach];
    }
    return true;
}

static uint32_t window_of(const struct head_design *design, uint32_t wanted)
{
    const struct description *d = &design->blueprint->description;
    if (head_borrows_kv(design))
        return 1;
    return MIN(wanted, design->blueprint->page_bytes[REACH_ALL] ? d->context : d->window);
}

static bool bind_head(struct head_design *design, const struct catalog *catalog, struct blueprint *target,
                      sl_error *error)
{
    struct blueprint *blueprint = design->blueprint = allocate(1, sizeof *blueprint, error);
    if (!blueprint)
        return false;
    blueprint->catalog = &design->narrowing.catalog;
    blueprint->vocabulary = target->vocabulary;
    blueprint->layers = allocate(HEAD_LAYER_LIMIT, sizeof *blueprint->layers, error);
    struct description *d = &blueprint->description;
    struct binding b = {{blueprint, d, {blueprint->catalog, d, ""}, .error = error},
                        design,
                        d,
                        target,
                        {blueprint->catalog, .error = error}};
    b.binder.taken = allocate(design->view.tensor_count, sizeof(bool), error);
    b.binder.failed = !blueprint->layers || !b.binder.taken;
    if (!b.binder.failed)
        packaging_bind(&b, catalog);
    d->checkpoint_names[TENSOR_OUTPUT] = d->gguf_names[TENSOR_OUTPUT] = NULL;
    free(b.binder.taken);
    return !binding_failed(&b);
}

static bool check_threshold(const struct head_design *design, sl_error *error)
{
    return !design->threshold || design->markov.confidence.rows ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s has no confidence head; leave out --confidence-threshold",
                design->view.path);
}

struct head_design *head_design(const struct catalog *catalog, struct blueprint *target,
                                struct head_options options, sl_error *error)
{
    static const struct prefix usual[] = {
        {"model.", ""}, {"midlayer.", "layers.0."}, {"dspark.", ""}, {"", ""}, {.to = NULL}};
    const struct prefix built_in[] = {built_in_prefix(target), {.to = NULL}};
    struct head_design *design = allocate(1, sizeof *design, error);
    if (!design)
        return NULL;
    design->target = target;
    design->threshold = options.threshold;
    if (!make_view(design, catalog ? catalog : target->catalog, catalog ? usual : built_in, error) ||
        !bind_head(design, catalog, target, error) || !check_threshold(design, error) ||
        !head_choose_kv(design, error)) {
        head_design_free(design);
        return NULL;
    }
    resident_adopt(design->blueprint, &design->narrowing);
    design->tapping.window = window_of(design, options.window);
    target->tapping = design->tapping;
    return design;
}

void head_design_free(struct head_design *design)
{
    if (!design)
        return;
    blueprint_free(design->blueprint);
    narrowing_free(&design->narrowing);
    free(design->view.tensors);
    free(design->names);
    free(design);
}

struct head_summary head_summary(const struct head_design *design)
{
    const struct blueprint *blueprint = design->blueprint;
    const struct description *d = &blueprint->description;
    struct head_summary summary = {
        design->mode,
        blueprint,
        sizeof *design + design->view.tensor_count * (2 * sizeof(struct tensor) + NAME_LIMIT),
        .token_bytes = head_matrix_bytes(&design->fusion),
        .borrowed_bytes = blueprint->output.rows ? 0 : head_matrix_bytes(&design->target->output),
        .block = MAX(design->block, 1),
    };
    for (const struct layer *layer = blueprint->layers; layer < blueprint->layers + d->layer_count; layer++)
        summary.token_bytes +=
            head_matrix_bytes(&layer->attention.key) + head_matrix_bytes(&layer->attention.value);
    summary.opening_bytes =
        inventory_slab_bytes(&blueprint->inventory) - design->table_bytes + summary.borrowed_bytes +
        inventory_bundle_bytes(&blueprint->inventory) / MAX(d->experts, 1) * d->active_experts;
    summary.step_bytes =
        design->block ? head_matrix_bytes(&design->markov.output) + sizeof(float) * blueprint->vocabulary
                      : summary.opening_bytes - head_matrix_bytes(&design->fusion);
    return summary;
}
