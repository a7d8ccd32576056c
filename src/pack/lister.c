#include "pack/lister.h"

#include "backend/quantize/quantize.h"
#include "format/unwritable.h"

static const struct tensor *find(const struct lister *l, enum tensor_role role, bool bias)
{
    char expected[NAME_LIMIT];
    return tensor_names_find(&l->manifest->source, (struct tensor_key){role, l->layer, .bias = bias},
                             expected);
}

const struct tensor *list_find(const struct lister *l, enum tensor_role role)
{
    return find(l, role, false);
}

static void name_in_gguf(const struct lister *l, struct tensor_key key, char name[NAME_LIMIT])
{
    /* Looking a tensor up in an empty catalog gives the name that it should have. */
    static const struct catalog empty = {.format = FORMAT_GGUF};
    tensor_names_find(&(struct tensor_names){&empty, l->config, ""}, key, name);
}

void list_entry(struct lister *l, enum tensor_role role, struct entry entry, const uint32_t *shape,
                uint32_t rank)
{
    if (l->failed)
        return;
    const struct tensor *tensor = find(l, entry.source.role, entry.source.bias);
    bool in_mxfp4 = entry.ways && !entry.transposed;
    if (!is_float_type(tensor->type) && !in_mxfp4) {
        l->failed = !UNWRITABLE(l->error, "the quantized tensor %s", tensor->name);
        return;
    }
    struct tensor_key key = {role, l->layer, .bias = entry.source.bias}, use = key;
    if (role == TENSOR_EMBEDDING && l->layout->output_is_embedding)
        use.role = TENSOR_OUTPUT;
    entry.source.layer = l->layer;

    entry.from = tensor->type;
    entry.to = in_mxfp4             ? DTYPE_MXFP4
               : entry.columns == 1 ? DTYPE_F32
                                    : mixture_choose(l->mixture, l->config, use, entry.from, entry.columns);
    char name[NAME_LIMIT];
    name_in_gguf(l, key, name);
    entry.offset = gguf_put_tensor(l->writer, name, entry.to, shape, rank);
    l->failed = !ARRAY_PUSH(&l->manifest->entries, entry, l->error);
}

static bool adds_one(const struct model_layout *layout, struct vector vector)
{
    for (size_t i = 0; i < layout->vectors.count; i++)
        if (layout->vectors.items[i].vector.offset == vector.offset)
            return layout->vectors.items[i].add_one;
    return false;
}

void list_vector(struct lister *l, enum tensor_role role, struct vector vector)
{
    if (!vector.length)
        return;
    struct entry entry = entry_of(role, vector.length, 1);
    entry.change = adds_one(l->layout, vector) ? CHANGE_ADD_ONE : CHANGE_NONE;
    list_entry(l, role, entry, &vector.length, 1);
}

static bool takes_bias(const struct lister *l, enum tensor_role role)
{
    if (role == TENSOR_QUERY || role == TENSOR_KEY || role == TENSOR_VALUE)
        return l->form->takes & (FORM_QKV_BIASES | FORM_ALL_BIASES);
    return l->form->takes & FORM_ALL_BIASES && role != TENSOR_OUTPUT;
}

void list_bias(struct lister *l, enum tensor_role role, uint32_t length)
{
    struct entry entry = entry_of(role, length, 1);
    entry.source.bias = true;
    list_entry(l, role, entry, &length, 1);
}

void list_tiled(struct lister *l, enum tensor_role role, struct matrix matrix, struct tiling tiling)
{
    if (!matrix.rows)
        return;
    struct entry entry = entry_of(role, matrix.rows, matrix.columns);
    entry.tiling = tiling;
    list_entry(l, role, entry, (uint32_t[]){matrix.rows, matrix.columns}, 2);
    if (!matrix.bias.length || l->failed)
        return;
    if (takes_bias(l, role))
        list_bias(l, role, matrix.rows);
    else
        l->failed = !UNWRITABLE(l->error, "the tensor %s", find(l, role, true)->name);
}

void list_matrix(struct lister *l, enum tensor_role role, struct matrix matrix)
{
    list_tiled(l, role, matrix, (struct tiling){0});
}
