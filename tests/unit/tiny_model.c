#include "tiny_model.h"

#include "base/file.h"
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 4, HIDDEN_SIZE = 32, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 16 };

static const char *const family_keys[TINY_KINDS] = {
    [TINY_EXPERTS] = "'model_type':'qwen3_moe','num_experts_per_tok':2",
    [TINY_WINDOWED] = "'model_type':'gemma3_text','sliding_window':9,'sliding_window_pattern':2",
    [TINY_RECURRENT] = ("'model_type':'qwen3_5_text','full_attention_interval':2,'linear_num_key_heads':2,"
                        "'linear_num_value_heads':4,'linear_key_head_dim':16,'linear_value_head_dim':16"),
    [TINY_DENSE] = "'model_type':'qwen3'",
};

struct tiny_writer {
    struct string header, data;
    char prefix[64];
    uint64_t seed;
    unsigned layers, inner, experts;
    float noise;
};

static void append(struct string *string, const void *bytes, size_t length)
{
    sl_error error;
    assert_ok(string_append(string, bytes, length, &error), &error);
}

static void add(struct tiny_writer *w, const char *name, unsigned rows, unsigned columns)
{
    char entry[256];
    size_t count = (size_t)rows * columns;
    int length = snprintf(entry, sizeof entry,
                          "%c\"%s%s\":{\"dtype\":\"F32\",\"shape\":[%u,%u],\"data_offsets\":[%zu,%zu]}",
                          w->header.count ? ',' : '{', w->prefix, name, rows, columns, w->data.count,
                          w->data.count + sizeof(float) * count);
    append(&w->header, entry, (size_t)length);
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_float(&w->seed) / (rows == 1 ? 1.0F : 3.0F) * (1 + (i % 3 ? w->noise : -w->noise));
    append(&w->data, values, count * sizeof *values);
    free(values);
}

static void add_mlp(struct tiny_writer *w)
{
    add(w, "gate_proj.weight", w->inner, HIDDEN_SIZE);
    add(w, "up_proj.weight", w->inner, HIDDEN_SIZE);
    add(w, "down_proj.weight", HIDDEN_SIZE, w->inner);
}

static void add_norms(struct tiny_writer *w)
{
    add(w, "input_layernorm.weight", 1, HIDDEN_SIZE);
    add(w, "post_attention_layernorm.weight", 1, HIDDEN_SIZE);
}

static void add_attention(struct tiny_writer *w, unsigned queries, unsigned inputs)
{
    add_norms(w);
    add(w, "self_attn.q_proj.weight", queries, inputs);
    add(w, "self_attn.k_proj.weight", KV_HEADS * HEAD_DIM, inputs);
    add(w, "self_attn.v_proj.weight", KV_HEADS * HEAD_DIM, inputs);
    add(w, "self_attn.o_proj.weight", HIDDEN_SIZE, HEADS * HEAD_DIM);
    add(w, "self_attn.q_norm.weight", 1, HEAD_DIM);
    add(w, "self_attn.k_norm.weight", 1, HEAD_DIM);
}

static void add_gated_deltanet(struct tiny_writer *w)
{
    add_norms(w);
    add(w, "linear_attn.in_proj_qkv.weight", 8 * HEAD_DIM, HIDDEN_SIZE);
    add(w, "linear_attn.in_proj_z.weight", HEADS * HEAD_DIM, HIDDEN_SIZE);
    add(w, "linear_attn.in_proj_a.weight", HEADS, HIDDEN_SIZE);
    add(w, "linear_attn.in_proj_b.weight", HEADS, HIDDEN_SIZE);
    add(w, "linear_attn.out_proj.weight", HIDDEN_SIZE, HEADS * HEAD_DIM);
    add(w, "linear_attn.conv1d.weight", 8 * HEAD_DIM, 4);
    add(w, "linear_attn.dt_bias", 1, HEADS);
    add(w, "linear_attn.A_log", 1, HEADS);
    add(w, "linear_attn.norm.weight", 1, HEAD_DIM);
}

static void add_layer(struct tiny_writer *w, enum tiny_kind kind, unsigned layer)
{
    sprintf(w->prefix, "model.layers.%u.", layer);
    if (kind == TINY_RECURRENT && layer % 2 == 0)
        add_gated_deltanet(w);
    else
        add_attention(w, HEADS * HEAD_DIM * (kind == TINY_RECURRENT ? 2 : 1), HIDDEN_SIZE);
    if (kind == TINY_WINDOWED) {
        add(w, "pre_feedforward_layernorm.weight", 1, HIDDEN_SIZE);
        add(w, "post_feedforward_layernorm.weight", 1, HIDDEN_SIZE);
    }
    sprintf(w->prefix, "model.layers.%u.mlp.", layer);
    if (kind != TINY_EXPERTS) {
        add_mlp(w);
        return;
    }
    add(w, "gate.weight", w->experts, HIDDEN_SIZE);
    for (unsigned expert = 0; expert < w->experts; expert++) {
        sprintf(w->prefix, "model.layers.%u.mlp.experts.%u.", layer, expert);
        add_mlp(w);
    }
}

/* Single quotes become double ones. */
static void write_json(const char *folder, const char *name, char *text)
{
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    free(write_file(folder, name, text, strlen(text)));
}

static void finish(struct tiny_writer *w, const char *folder, const char *own_keys)
{
    char config[1024];
    snprintf(config, sizeof config,
             "{%s,'num_hidden_layers':%u,'hidden_size':%d,'intermediate_size':%u,'num_attention_heads':%d,"
             "'num_key_value_heads':%d,'head_dim':%d}",
             own_keys, w->layers, HIDDEN_SIZE, w->inner, HEADS, KV_HEADS, HEAD_DIM);
    write_json(folder, "config.json", config);
    write_json(folder, "generation_config.json", (char[]){"{'do_sample':false}"});

    struct string file = {0};
    append(&w->header, "}", 1);
    append(&file, &(uint64_t){w->header.count}, sizeof(uint64_t));
    append(&file, w->header.items, w->header.count);
    append(&file, w->data.items, w->data.count);
    free(write_file(folder, "model.safetensors", file.items, file.count));
    free(file.items);
    free(w->header.items);
    free(w->data.items);
}

static void write_tokenizer(const char *folder)
{
    static const char template[] =
        "{% for m in messages %}{{ m.role[0] | upper }}{{ m.reasoning_content }}{{ m.content }}{% endfor %}A";
    char text[1024] = "{'pre_tokenizer':{'type':'ByteLevel','add_prefix_space':false},"
                      "'decoder':{'type':'ByteLevel'},'model':{'type':'BPE','merges':[],'vocab':{";
    for (int id = 0; id < TINY_VOCABULARY; id++)
        sprintf(text + strlen(text), "'\\u%04x':%d%s", 'A' + id, id, id + 1 < TINY_VOCABULARY ? "," : "}}}");
    write_json(folder, "tokenizer.json", text);
    free(write_file(folder, "chat_template.jinja", template, strlen(template)));
}

void tiny_write(const char *folder, struct tiny_recipe recipe)
{
    bool is_moe = recipe.kind == TINY_EXPERTS;
    struct tiny_writer w = {.seed = recipe.kind, LAYERS, .inner = 48, .experts = 6, recipe.noise};
    if (recipe.large) {
        w.inner = is_moe ? 96 : 1536;
        w.experts = 16;
    }
    add(&w, "model.embed_tokens.weight", TINY_VOCABULARY, HIDDEN_SIZE);
    add(&w, "model.norm.weight", 1, HIDDEN_SIZE);
    add(&w, "lm_head.weight", TINY_VOCABULARY, HIDDEN_SIZE);
    for (unsigned layer = 0; layer < LAYERS; layer++)
        add_layer(&w, recipe.kind, layer);
    char own[512];
    snprintf(own, sizeof own, "%s,'num_experts':%u,'moe_intermediate_size':%u", family_keys[recipe.kind],
             w.experts, w.inner);
    finish(&w, folder, is_moe ? own : family_keys[recipe.kind]);
    write_tokenizer(folder);
}

void tiny_write_head(const char *folder, bool stepwise)
{
    struct tiny_writer w = {.layers = 1, .inner = 48};
    add(&w, "fc.weight", HIDDEN_SIZE, 3 * HIDDEN_SIZE);
    add(&w, "norm.weight", 1, HIDDEN_SIZE);
    add(&w, stepwise ? "layers.0.hidden_norm.weight" : "hidden_norm.weight", 1, HIDDEN_SIZE);
    if (stepwise) {
        add(&w, "embed_tokens.weight", TINY_VOCABULARY, HIDDEN_SIZE);
        add(&w, "lm_head.weight", TINY_VOCABULARY, HIDDEN_SIZE);
    }
    sprintf(w.prefix, "layers.0.");
    add_attention(&w, HEADS * HEAD_DIM, stepwise ? 2 * HIDDEN_SIZE : HIDDEN_SIZE);
    sprintf(w.prefix, "layers.0.mlp.");
    add_mlp(&w);
    finish(&w, folder,
           stepwise ? "'model_type':'qwen3','architectures':['Qwen3Eagle3Model'],'target_layer_ids':[0,1,2]"
                    : "'model_type':'qwen3','architectures':['DFlashDraftModel'],'block_size':4,"
                      "'dflash_config':{'mask_token_id':1,'target_layer_ids':[0,1,2]}");
}

struct tiny_model *tiny_open(const char *folder, enum tiny_kind kind)
{
    sl_error error;
    struct tiny_model *tiny = calloc(1, sizeof *tiny);
    tiny_write(folder, (struct tiny_recipe){.kind = kind});
    tiny->catalog = catalog_open(folder, &error);
    assert_ok(tiny->catalog && file_read(tiny->catalog->files->path, GIB, &tiny->file, &error), &error);
    tiny->layout = layout_create(tiny->catalog, &error);
    assert_ok(tiny->layout, &error);
    mock_source_init(&tiny->mock, tiny->file.items, tiny->file.count);
    tiny->ledger.budget = 64 * MIB;
    tiny->device = cpu_open(NULL, 2, &tiny->ledger, &error);
    assert_ok(tiny->device, &error);
    tiny->model = model_open(tiny->layout, &tiny->mock.source, tiny->device, &tiny->ledger, &error);
    assert_ok(tiny->model, &error);
    return tiny;
}

void tiny_close(struct tiny_model *tiny)
{
    model_close(tiny->model);
    tiny->device->close(tiny->device);
    assert_int_equal(tiny->ledger.used, 0);
    layout_free(tiny->layout);
    catalog_close(tiny->catalog);
    free(tiny->file.items);
    free(tiny);
}
