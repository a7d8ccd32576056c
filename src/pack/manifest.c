#include "pack/manifest.h"

#include "format/unwritable.h"
#include "pack/settings.h"
#include "quantize/quantize.h"

/* The first problem sticks. */
struct lister {
    struct manifest *manifest;
    const struct blueprint *blueprint;
    const struct form *form;
    const struct mixture *mixture;
    struct gguf_writer *writer;
    struct names source, target;
    uint32_t layer;
    sl_error *error;
    bool failed;
};

static const struct tensor *find(const struct lister *l, struct tensor_key key)
{
    char expected[NAME_LIMIT];
    return names_find(&l->source, key, expected);
}

static void add(struct lister *l, struct entry entry, const uint32_t *shape, uint32_t rank)
{
    if (l->failed)
        return;
    if (!is_float_type(entry.from)) {
        l->failed = !UNWRITABLE(l->error, "the quantized tensor %s", entry.source_name);
        return;
    }
    struct tensor_key use = entry.key;
    if (use.role == TENSOR_EMBEDDING && l->blueprint->output_is_embedding)
        use.role = TENSOR_OUTPUT;
    entry.to = rank == 1 ? DTYPE_F32
                         : mixture_choose(l->mixture, l->source.description, use, entry.from, entry.columns);
    char name[NAME_LIMIT];
    names_find(&l->target, entry.key, name);
    entry.offset = gguf_put_tensor(l->writer, name, entry.to, shape, rank);
    l->failed = !ARRAY_PUSH(&l->manifest->entries, entry, l->error);
}

/* The blueprint has checked that the tensor is there, with this shape. */
static void add_whole(struct lister *l, struct tensor_key key, const uint32_t *shape, uint32_t rank)
{
    const struct tensor *tensor = find(l, key);
    struct entry entry = {key, tensor->name, tensor->type, .stack = 1, .rows = shape[0]};
    entry.columns = rank == 1 ? 1 : shape[1];
    entry.range = (struct range){tensor->file, tensor->offset, tensor->bytes};
    add(l, entry, shape, rank);
}

static void add_vector(struct lister *l, enum tensor_role role, struct vector vector)
{
    if (vector.length)
        add_whole(l, (struct tensor_key){role, .layer = l->layer}, &vector.length, 1);
}

static bool takes_bias(const struct form *form, enum tensor_role role)
{
    if (role == TENSOR_QUERY || role == TENSOR_KEY || role == TENSOR_VALUE)
        return form->takes & (FORM_QKV_BIASES | FORM_ALL_BIASES);
    return form->takes & FORM_ALL_BIASES && role != TENSOR_OUTPUT;
}

static void add_matrix(struct lister *l, enum tensor_role role, const struct matrix *matrix)
{
    add_whole(l, (struct tensor_key){role, .layer = l->layer}, (uint32_t[]){matrix->rows, matrix->columns},
              2);
    if (!matrix->bias.length || l->failed)
        return;
    struct tensor_key bias = {role, l->layer, .bias = true};
    if (takes_bias(l->form, role))
        add_whole(l, bias, &matrix->rows, 1);
    else
        l->failed = !UNWRITABLE(l->error, "the tensor %s", find(l, bias)->name);
}

/* However the checkpoint has them, they become three stacks. */
static void add_experts(struct lister *l, const struct expert_weights *weights)
{
    static const enum tensor_role roles[] = {[EXPERT_GATE] = TENSOR_EXPERTS_GATE,
                                             [EXPERT_UP] = TENSOR_EXPERTS_UP,
                                             [EXPERT_DOWN] = TENSOR_EXPERTS_DOWN};
    const struct description *d = l->source.description;
    add_matrix(l, TENSOR_ROUTER, &weights->router);
    for (unsigned part = 0; part < COUNT_OF(roles); part++) {
        struct entry entry = {
            .key = {roles[part], .layer = l->layer},
            .source_name = "an expert",
            .from = weights->types[part],
            .stack = d->experts,
            .rows = part == EXPERT_DOWN ? d->width : d->expert_width,
            .columns = part == EXPERT_DOWN ? d->expert_width : d->width,
            .experts = l->blueprint->inventory.bundles.items + (size_t)weights->group * d->experts,
            .part = part,
        };
        add(l, entry, (uint32_t[]){entry.stack, entry.rows, entry.columns}, 3);
    }
}

static void add_layer(struct lister *l, const struct layer *layer)
{
    const struct tensor *fused = find(l, (struct tensor_key){TENSOR_QUERY_KEY_VALUE, .layer = l->layer});
    if (fused) {
        l->failed = l->failed || !UNWRITABLE(l->error, "the fused tensor %s", fused->name);
        return;
    }
    add_vector(l, TENSOR_MIXER_NORM, layer->norms[MIXER]);
    add_matrix(l, TENSOR_QUERY, &layer->attention.query);
    add_matrix(l, TENSOR_KEY, &layer->attention.key);
    add_matrix(l, TENSOR_VALUE, &layer->attention.value);
    add_vector(l, TENSOR_QUERY_NORM, layer->attention.query_norm);
    add_vector(l, TENSOR_KEY_NORM, layer->attention.key_norm);
    add_matrix(l, TENSOR_ATTENTION_OUTPUT, &layer->attention.output);
    add_vector(l, TENSOR_FEED_FORWARD_NORM, layer->norms[FEED_FORWARD]);
    if (layer->is.blocks[FEED_FORWARD] == BLOCK_EXPERTS) {
        add_experts(l, &layer->experts);
        return;
    }
    add_matrix(l, TENSOR_GATE, &layer->mlp.gate);
    add_matrix(l, TENSOR_UP, &layer->mlp.up);
    add_matrix(l, TENSOR_DOWN, &layer->mlp.down);
}

static bool add_divisors(struct lister *l)
{
    struct manifest *manifest = l->manifest;
    manifest->divisor_count =
        pack_rope_divisors(&l->source.description->ropes[REACH_ALL], manifest->divisors);
    if (!manifest->divisor_count)
        return true;
    manifest->divisor_offset =
        gguf_put_tensor(l->writer, "rope_freqs.weight", DTYPE_F32, &manifest->divisor_count, 1);
    return l->form->takes & FORM_ROPE_DIVISORS ||
           UNWRITABLE(l->error, "RoPE scaling of type 'llama3' in this family");
}

bool manifest_make(struct manifest *manifest, const struct blueprint *blueprint, const struct form *form,
                   const struct mixture *mixture, struct gguf_writer *writer, sl_error *error)
{
    /* Looking a tensor up in an empty catalog gives the name that it should have. */
    static const struct catalog empty = {.format = FORMAT_GGUF};
    const struct description *d = &blueprint->description;
    struct lister l = {manifest, blueprint, form, mixture, writer, .error = error};
    l.source = names_for(blueprint->catalog, d);
    l.target = names_for(&empty, d);
    add_whole(&l, (struct tensor_key){.role = TENSOR_EMBEDDING},
              (uint32_t[]){blueprint->vocabulary, d->width}, 2);
    for (; l.layer < d->layer_count; l.layer++)
        add_layer(&l, &blueprint->layers[l.layer]);
    add_vector(&l, TENSOR_FINAL_NORM, blueprint->final_norm);
    if (!blueprint->output_is_embedding)
        add_matrix(&l, TENSOR_OUTPUT, &blueprint->output);
    return !l.failed && add_divisors(&l);
}
