#include "tiny_model.h"

#include "base/file.h"
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 4, WIDTH = 32, INNER = 48, HEADS = 4, KV_HEADS = 2, HEAD = 16, EXPERTS = 6 };

static const char *const settings[TINY_KINDS] = {
    [TINY_EXPERTS] =
        "'model_type':'qwen3_moe','num_experts':6,'num_experts_per_tok':2,'moe_intermediate_size':48",
    [TINY_WINDOWED] = "'model_type':'gemma3_text','sliding_window':9,'sliding_window_pattern':2",
    [TINY_RECURRENT] = ("'model_type':'qwen3_5_text','full_attention_interval':2,'linear_num_key_heads':2,"
                        "'linear_num_value_heads':4,'linear_key_head_dim':16,'linear_value_head_dim':16"),
};

struct writer {
    struct string header, data;
    char prefix[64];
    uint64_t seed;
};

static void append(struct string *string, const void *bytes, size_t length)
{
    sl_error error;
    assert_ok(string_append(string, bytes, length, &error), &error);
}

static void add(struct writer *w, const char *name, unsigned rows, unsigned columns)
{
    char entry[256];
    int length = snprintf(entry, sizeof entry,
                          "%c\"%s%s\":{\"dtype\":\"F32\",\"shape\":[%u,%u],\"data_offsets\":[%zu,%zu]}",
                          w->header.count ? ',' : '{', w->prefix, name, rows, columns, w->data.count,
                          w->data.count + sizeof(float) * rows * columns);
    append(&w->header, entry, (size_t)length);
    for (size_t i = 0; i < (size_t)rows * columns; i++)
        append(&w->data, &(float){random_float(&w->seed) / (rows == 1 ? 1.0F : 3.0F)}, sizeof(float));
}

static void add_mlp(struct writer *w)
{
    add(w, "gate_proj.weight", INNER, WIDTH);
    add(w, "up_proj.weight", INNER, WIDTH);
    add(w, "down_proj.weight", WIDTH, INNER);
}

/* Every layer gets the tensors of every block, and each family takes what it needs. */
static void add_layer(struct writer *w, enum tiny_kind kind, unsigned layer)
{
    static const struct {
        const char *name;
        unsigned rows, columns;
    } tensors[] = {
        {"input_layernorm.weight", 1, WIDTH},
        {"post_attention_layernorm.weight", 1, WIDTH},
        {"pre_feedforward_layernorm.weight", 1, WIDTH},
        {"post_feedforward_layernorm.weight", 1, WIDTH},
        {"self_attn.k_proj.weight", KV_HEADS * HEAD, WIDTH},
        {"self_attn.v_proj.weight", KV_HEADS * HEAD, WIDTH},
        {"self_attn.o_proj.weight", WIDTH, HEADS * HEAD},
        {"self_attn.q_norm.weight", 1, HEAD},
        {"self_attn.k_norm.weight", 1, HEAD},
        {"linear_attn.in_proj_qkv.weight", 8 * HEAD, WIDTH},
        {"linear_attn.in_proj_z.weight", HEADS * HEAD, WIDTH},
        {"linear_attn.in_proj_a.weight", HEADS, WIDTH},
        {"linear_attn.in_proj_b.weight", HEADS, WIDTH},
        {"linear_attn.out_proj.weight", WIDTH, HEADS * HEAD},
        {"linear_attn.conv1d.weight", 8 * HEAD, 4},
        {"linear_attn.dt_bias", 1, HEADS},
        {"linear_attn.A_log", 1, HEADS},
        {"linear_attn.norm.weight", 1, HEAD},
        {"mlp.gate.weight", EXPERTS, WIDTH},
    };
    sprintf(w->prefix, "model.layers.%u.", layer);
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        add(w, tensors[i].name, tensors[i].rows, tensors[i].columns);
    add(w, "self_attn.q_proj.weight", HEADS * HEAD * (kind == TINY_RECURRENT ? 2 : 1), WIDTH);
    sprintf(w->prefix, "model.layers.%u.mlp.", layer);
    add_mlp(w);
    for (unsigned expert = 0; expert < EXPERTS; expert++) {
        sprintf(w->prefix, "model.layers.%u.mlp.experts.%u.", layer, expert);
        add_mlp(w);
    }
}

static void write_checkpoint(const char *folder, enum tiny_kind kind, struct string *file)
{
    char config[1024];
    snprintf(config, sizeof config,
             "{%s,'num_hidden_layers':%d,'hidden_size':%d,'intermediate_size':%d,'num_attention_heads':%d,"
             "'num_key_value_heads':%d,'head_dim':%d}",
             settings[kind], LAYERS, WIDTH, INNER, HEADS, KV_HEADS, HEAD);
    for (char *quote; (quote = strchr(config, '\''));)
        *quote = '"';
    free(write_file(folder, "config.json", config, strlen(config)));

    struct writer w = {.seed = kind};
    add(&w, "model.embed_tokens.weight", TINY_VOCABULARY, WIDTH);
    add(&w, "model.norm.weight", 1, WIDTH);
    add(&w, "lm_head.weight", TINY_VOCABULARY, WIDTH);
    for (unsigned layer = 0; layer < LAYERS; layer++)
        add_layer(&w, kind, layer);
    append(&w.header, "}", 1);
    append(file, &(uint64_t){w.header.count}, sizeof(uint64_t));
    append(file, w.header.items, w.header.count);
    append(file, w.data.items, w.data.count);
    free(write_file(folder, "model.safetensors", file->items, file->count));
    free(w.header.items);
    free(w.data.items);
}

struct tiny_model *tiny_open(const char *folder, enum tiny_kind kind)
{
    sl_error error;
    struct tiny_model *tiny = calloc(1, sizeof *tiny);
    write_checkpoint(folder, kind, &tiny->file);
    tiny->catalog = catalog_open(folder, &error);
    assert_ok(tiny->catalog, &error);
    tiny->blueprint = blueprint_create(tiny->catalog, &error);
    assert_ok(tiny->blueprint, &error);
    mock_source_init(&tiny->mock, tiny->file.items, tiny->file.count);
    tiny->ledger.budget = 64 * MIB;
    tiny->device = cpu_open(NULL, 2, &tiny->ledger, &error);
    assert_ok(tiny->device, &error);
    tiny->model = model_open(tiny->blueprint, &tiny->mock.source, tiny->device, &tiny->ledger, &error);
    assert_ok(tiny->model, &error);
    return tiny;
}

void tiny_close(struct tiny_model *tiny)
{
    model_close(tiny->model);
    tiny->device->close(tiny->device);
    assert_int_equal(tiny->ledger.used, 0);
    blueprint_free(tiny->blueprint);
    catalog_close(tiny->catalog);
    free(tiny->file.items);
    free(tiny);
}
