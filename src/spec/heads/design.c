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
    return quantized_view_init(&design->quantized, view, DTYPE_Q5_0, error);
}

/* GGUF numbers the layer on from the model's last. */
static struct prefix built_in_prefix(const struct model_layout *target)
{
    if (target->catalog->format != FORMAT_GGUF)
        return (struct prefix){"mtp.", ""};
    struct prefix prefix = {.to = "blk.0."};
    snprintf(prefix.from, sizeof prefix.from, "blk.%u.", target->config.layer_count);
    return prefix;
}

bool head_built_in(const struct model_layout *target)
{
    char name[NAME_LIMIT];
    snprintf(name, sizeof name, "%s%s.weight", built_in_prefix(target).from,
             target->catalog->format == FORMAT_GGUF ? "nextn.eh_proj" : "fc");
    return catalog_find(target->catalog, name);
}

bool head_choose_kv(struct head_design *design, sl_error *error)
{
    if (!head_shares_kv(design))
        return layout_choose_kv(design->layout, design->target->kv.bits, 0, error);
    layout_borrow_kv(design->layout, design->target);
    return true;
}

static uint32_t window_of(const struct head_design *design, uint32_t wanted)
{
    const struct model_config *cfg = &design->layout->config;
    if (head_shares_kv(design))
        return 1;
    bool sees_all = config_kv_owner(cfg, cfg->layer_count, false) >= 0;
    return MIN(wanted, sees_all ? cfg->max_positions : cfg->sliding.window);
}

static bool bind_head(struct head_design *design, const struct catalog *catalog, struct model_layout *target,
                      sl_error *error)
{
    struct model_layout *layout = design->layout = allocate(1, sizeof *layout, error);
    if (!layout)
        return false;
    layout->catalog = &design->quantized.catalog;
    layout->vocab_size = target->vocab_size;
    layout->layers = allocate(HEAD_LAYER_LIMIT, sizeof *layout->layers, error);
    struct model_config *cfg = &layout->config;
    struct binding b = {{layout, cfg, {layout->catalog, cfg, ""}, .error = error},
                        design,
                        cfg,
                        target,
                        {layout->catalog, .error = error}};
    b.binder.taken = allocate(design->view.tensor_count, sizeof(bool), error);
    b.binder.failed = !layout->layers || !b.binder.taken;
    if (!b.binder.failed)
        head_format_bind(&b, catalog);
    cfg->checkpoint_names[TENSOR_OUTPUT] = cfg->gguf_names[TENSOR_OUTPUT] = NULL;
    free(b.binder.taken);
    return !binding_failed(&b);
}

static bool check_threshold(const struct head_design *design, sl_error *error)
{
    return !design->threshold || design->markov.confidence.rows ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s has no confidence head; leave out --confidence-threshold",
                design->view.path);
}

struct head_design *head_design(const struct catalog *catalog, struct model_layout *target,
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
    resident_adopt(design->layout, &design->quantized);
    layout_keep_aux_hidden(target, design->aux_layers, window_of(design, options.window));
    return design;
}

void head_design_free(struct head_design *design)
{
    if (!design)
        return;
    layout_free(design->layout);
    quantized_view_free(&design->quantized);
    free(design->view.tensors);
    free(design->names);
    free(design);
}

struct head_summary head_summary(const struct head_design *design)
{
    const struct model_layout *layout = design->layout;
    const struct model_config *cfg = &layout->config;
    struct head_summary summary = {
        design->mode,
        layout,
        sizeof *design + design->view.tensor_count * (2 * sizeof(struct tensor) + NAME_LIMIT),
        .token_bytes = head_matrix_bytes(&design->fusion),
        .borrowed_bytes = layout->output.rows ? 0 : head_matrix_bytes(&design->target->output),
        .block = MAX(design->block, 1),
    };
    for (const struct layer *layer = layout->layers; layer < layout->layers + cfg->layer_count; layer++)
        summary.token_bytes +=
            head_matrix_bytes(&layer->attention.key) + head_matrix_bytes(&layer->attention.value);
    summary.first_step_bytes =
        weight_index_slab_bytes(&layout->weight_index) - design->table_bytes + summary.borrowed_bytes +
        weight_index_expert_bytes(&layout->weight_index) / MAX(cfg->moe.experts, 1) * cfg->moe.active_experts;
    summary.step_bytes = design->block
                             ? head_matrix_bytes(&design->markov.output) + sizeof(float) * layout->vocab_size
                             : summary.first_step_bytes - head_matrix_bytes(&design->fusion);
    return summary;
}
