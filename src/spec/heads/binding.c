#include "spec/heads/binding.h"

#include "model/tensors.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool binding_failed(struct binding *b)
{
    return b->settings.failed = b->binder.failed |= b->settings.failed;
}

struct settings *binding_settings(struct binding *b, const char *key)
{
    json_object *top = b->design->view.settings, *nested = json_member(top, "dflash_config");
    b->settings.object = key && json_member(nested, key) ? nested : top;
    binding_failed(b);
    return &b->settings;
}

uint32_t binding_count(struct binding *b, const char *key, int64_t fallback, uint32_t most)
{
    uint32_t count = settings_count(binding_settings(b, key), key, key, fallback);
    if (count > most)
        settings_unsupported(&b->settings, "a %s above %u", key, most);
    return MIN(count, most);
}

bool binding_flag(struct binding *b, const char *key, bool fallback)
{
    return settings_flag(binding_settings(b, key), key, key, fallback);
}

void binding_expect(struct binding *b, const char *key, const char *text)
{
    const char *given = settings_text(binding_settings(b, key), key, key, text);
    if (strcmp(given, text) != 0)
        settings_unsupported(&b->settings, "the %s '%.40s'", key, given);
}

void binding_mismatch(struct binding *b, const char *format, ...)
{
    if (binding_failed(b))
        return;
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(b->binder.error, SL_ERROR_ARGUMENT, "%s is a drafter for another model: %s" OTHER_TARGET,
              b->design->view.path, cause);
    b->binder.failed = true;
}

/* The binder goes by roles, and the output's is the one whose name is taken as it stands. */
static enum tensor_role role_for(struct binding *b, const char *name)
{
    b->config->checkpoint_names[TENSOR_OUTPUT] = b->config->gguf_names[TENSOR_OUTPUT] = name;
    binding_failed(b);
    bind_take_role(&b->binder, TENSOR_OUTPUT);
    return TENSOR_OUTPUT;
}

const struct tensor *binding_find(struct binding *b, const char *name)
{
    return bind_optional(&b->binder, role_for(b, name), 0);
}

struct matrix binding_matrix(struct binding *b, const char *name, uint32_t rows, uint32_t columns)
{
    return bind_matrix(&b->binder, role_for(b, name), rows, columns);
}

struct vector binding_norm(struct binding *b, const char *name, uint32_t length)
{
    return bind_norm(&b->binder, role_for(b, name), length);
}

struct table binding_table(struct binding *b, const char *name, uint32_t columns)
{
    struct table table;
    table.tensor = bind_table(&b->binder, role_for(b, name), columns);
    table.matrix = binding_matrix(b, name, b->target->vocab_size, columns);
    b->design->table_bytes += head_matrix_bytes(&table.matrix);
    return table;
}

/* The design has its own copy of the tensors' headers. */
static void reshape(struct binding *b, const char *name, const uint32_t shape[3], uint64_t columns)
{
    struct tensor *tensor = (struct tensor *)bind_required(&b->binder, role_for(b, name), 0);
    if (!bind_check(&b->binder, tensor, shape[0], shape[1], shape[2]))
        return;
    tensor->rank = 2;
    tensor->shape[0] = (uint64_t)shape[0] * shape[1] * shape[2] / columns;
    tensor->shape[1] = columns;
}

void binding_stack(struct binding *b, const char *name, uint32_t stack, uint32_t rows, uint32_t columns,
                   struct matrix *out)
{
    reshape(b, name, (uint32_t[]){stack, rows, columns}, columns);
    for (uint32_t i = 0; i < stack; i++)
        out[i] = bind_rows(&b->binder, role_for(b, name), stack * rows, i * rows, rows, columns);
}

struct vector binding_vector(struct binding *b, const char *name, uint32_t stack, uint32_t rows,
                             uint32_t columns)
{
    reshape(b, name, (uint32_t[]){stack, rows, columns}, (uint64_t)stack * rows * columns);
    return bind_vector(&b->binder, role_for(b, name), stack * rows * columns);
}

const struct tensor *binding_integers(struct binding *b, const char *name, uint32_t count)
{
    const struct tensor *tensor = bind_required(&b->binder, role_for(b, name), 0);
    if (tensor && (strcmp(tensor->type_name, "I64") != 0 || tensor->bytes != count * sizeof(int64_t)))
        settings_damaged(binding_settings(b, NULL), "the tensor %s is not %u integers of 64 bits",
                         tensor->name, count);
    return binding_failed(b) ? NULL : tensor;
}

void binding_layers(struct binding *b, const char *norm)
{
    for (b->binder.layer = 0; b->binder.layer < b->config->layer_count && !binding_failed(b);
         b->binder.layer++)
        layout_bind_layer(&b->binder);
    b->design->layout->final_norm = binding_norm(b, norm, b->config->hidden_size);
}

bool binding_read_row(struct binding *b, const struct catalog *catalog, const struct tensor *tensor,
                      uint64_t row, float *out)
{
    uint32_t width = (uint32_t)tensor->shape[tensor->rank - 1];
    b->binder.failed =
        binding_failed(b) || !tensor_read(catalog, tensor, out, row * width, width, b->binder.error);
    return !b->binder.failed;
}

/* A little more than the share of a row's size by which this type moves it. */
static double rounding_of(enum dtype type)
{
    return 0.01 + 3 * exp2(-8.0 * dtypes[type].block_bytes / dtypes[type].block_length);
}

/* The target may be in any quantization, so a few rows are compared within what that changes. */
static bool is_copy(struct binding *b, const struct tensor *narrowed, const struct tensor *theirs)
{
    enum { SAMPLES = 8 };
    const struct tensor *own = catalog_find(&b->design->view, narrowed->name);
    uint32_t width = b->target->config.hidden_size, rows = b->target->vocab_size;
    if (own->rank != 2 || own->shape[0] != rows || own->shape[1] != width || binding_failed(b))
        return false;
    /* Bonsai's repeats the target's in a type of its own. A plan from headers expects a copy too. */
    if (own->type == DTYPE_UNSUPPORTED || b->target->catalog->headers_only)
        return true;
    float *values = allocate(2 * (size_t)width, sizeof *values, b->binder.error);
    double size = 0, distance = 0;
    b->binder.failed = !values;
    for (uint64_t sample = 0; values && sample < SAMPLES; sample++) {
        uint64_t row = (2 * sample + 1) * rows / (2 * SAMPLES);
        if (!binding_read_row(b, &b->design->view, own, row, values) ||
            !binding_read_row(b, b->target->catalog, theirs, row, values + width))
            break;
        for (uint32_t i = 0; i < width; i++) {
            size += pow(values[i], 2);
            distance += pow(values[i] - values[width + i], 2);
        }
    }
    free(values);
    return sqrt(distance) <= sqrt(size) * (rounding_of(own->type) + rounding_of(theirs->type));
}

void binding_embedding(struct binding *b)
{
    static const char name[] = "embed_tokens|token_embd";
    const struct tensor *own = binding_find(b, name);
    if (own && !is_copy(b, own, b->target->embedding))
        b->design->layout->embedding = bind_table(&b->binder, role_for(b, name), b->config->hidden_size);
}

static const struct tensor *output_of(const struct model_layout *target)
{
    char expected[NAME_LIMIT];
    struct tensor_names names = tensor_names_for(target->catalog, &target->config);
    return target->output_is_embedding
               ? target->embedding
               : tensor_names_find(&names, (struct tensor_key){.role = TENSOR_OUTPUT}, expected);
}

void binding_output(struct binding *b)
{
    static const char name[] = "lm_head|output";
    struct head_design *design = b->design;
    const struct tensor *own = binding_find(b, name), *list = binding_find(b, "d2t");
    uint32_t all = b->target->vocab_size;
    design->vocab_size =
        binding_count(b, "draft_vocab_size", list ? (int64_t)MIN(list->shape[0], all) : all, all);
    if (design->vocab_size < all) {
        design->token_list = binding_integers(b, "d2t", design->vocab_size);
        design->list_of_offsets = design->view.format != FORMAT_GGUF;
    }
    design->output = output_of(b->target);
    if (design->vocab_size < all || (own && !is_copy(b, own, design->output))) {
        design->output = own;
        design->layout->output = binding_matrix(b, name, design->vocab_size, b->config->hidden_size);
    }
}

void binding_refuse_unclaimed(struct binding *b)
{
    /* Left over from training. */
    static const char *const idle[] = {"t2d", "verifier_", "rotary_emb."};
    const struct catalog *catalog = b->binder.names.catalog;
    for (const struct tensor *t = catalog->tensors; t < catalog->tensors + catalog->tensor_count; t++) {
        bool known = bind_has_taken(&b->binder, t);
        for (size_t k = 0; k < COUNT_OF(idle); k++)
            known |= strstr(t->name, idle[k]) != NULL;
        if (!known)
            settings_unsupported(binding_settings(b, NULL), "a drafter with the tensor %.100s", t->name);
    }
}
