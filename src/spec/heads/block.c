/* The backbone of DSpark, DFlash and DSpine. The target's taps go straight into each layer's keys and values.
 * The layers then run once a round on the last token and a block of masks, and each row guesses a later
 * token. */
#include "kv/aux_hidden.h"
#include "spec/heads/binding.h"
#include "spec/heads/pass.h"

#include <math.h>

enum { NOISE_FEATURES = 128 };

static struct operand take_taps(struct head_pass *p)
{
    return pass_operand(&p->pass, p->pass.count, p->design->fusion.columns);
}

static bool read_context(struct head_pass *p, const sl_token *tokens)
{
    (void)tokens;
    struct pass *pass = &p->pass;
    struct operand taps = take_taps(p);
    aux_hidden_read(p->request->target, p->context->length, taps.rows);
    if (!head_project(p, &taps, &p->design->fusion, pass->hidden))
        return false;
    pass_norm_input(pass, p->design->backbone.context_norm);
    const struct scratch device_scratch = pass->device_scratch, host_scratch = pass->host_scratch;
    for (uint32_t i = 0; i < pass->config->layer_count; i++) {
        if (!attention_store_kv(pass, &pass->layout->layers[i]))
            return false;
        pass->device_scratch = device_scratch;
        pass->host_scratch = host_scratch;
    }
    return true;
}

/* For the anchor and for a mask. */
struct work {
    struct rows embeddings, noise;
    struct operand features, inner;
};

static struct work take_scratch(struct head_pass *p)
{
    struct pass *pass = &p->pass;
    struct work work;
    work.embeddings = pass_rows(pass, 2, pass->config->hidden_size);
    work.noise = pass_rows(pass, 2, pass->config->hidden_size);
    work.features = pass_operand(pass, 2, NOISE_FEATURES);
    work.inner = pass_operand(pass, 2, pass->config->hidden_size);
    return work;
}

/* The anchor is at one end of the scale of noise that the head was trained on, and masks are at the other. */
static bool add_noise_levels(struct head_pass *p, struct work *work)
{
    enum { HALF = NOISE_FEATURES / 2 };
    struct device *device = p->pass.device;
    float features[2][NOISE_FEATURES];
    for (size_t row = 0; row < 2; row++)
        for (size_t i = 0; i < HALF; i++) {
            double angle = row ? 0 : 1000 * pow(10000, -(double)i / HALF);
            features[row][i] = (float)sin(angle);
            features[row][HALF + i] = (float)cos(angle);
        }
    device->write(device, work->features.rows.data, features, sizeof features);
    if (!head_project(p, &work->features, &p->design->backbone.noise_in, work->inner.rows))
        return false;
    device->glu(device, work->inner.rows, work->inner.rows, work->inner.rows, ACTIVATION_SIGMOID);
    if (!head_project(p, &work->inner, &p->design->backbone.noise_out, work->noise))
        return false;
    device->add(device, work->embeddings, work->noise, 1);
    return true;
}

static bool embed_block(struct head_pass *p)
{
    struct work work = take_scratch(p);
    const sl_token tokens[] = {p->draft->nodes[ROOT].token, p->design->mask};
    if (!head_embed(p, tokens, work.embeddings) ||
        (p->design->backbone.noise_in.rows && !add_noise_levels(p, &work)))
        return false;
    for (uint32_t row = 0; row < p->pass.count; row++)
        head_copy(p, rows_range(p->pass.hidden, row, 1), rows_range(work.embeddings, MIN(row, 1), 1));
    return true;
}

/* A block can be cut short only if no row sees those after it. */
static uint32_t rows_needed(const struct head_design *design, uint32_t guesses)
{
    const struct model_config *cfg = &design->layout->config;
    for (uint32_t i = 0; i < cfg->layer_count; i++)
        if (cfg->layers[i].attention.non_causal)
            return design->block;
    return design->shift + guesses;
}

static bool run_block(struct head_pass *p)
{
    const struct head_design *design = p->design;
    struct pass *pass = &p->pass;
    struct round *round = p->round;
    uint32_t guesses = MIN(design->block - design->shift, p->draft->depth_limit);
    p->context->horizon = p->context->length + design->block;
    round->hidden.count = round->logits.count = round->notes.count = guesses;
    if (!head_enter(p, NULL, rows_needed(design, guesses)) || !embed_block(p))
        return false;
    for (uint32_t i = 0; i < pass->config->layer_count; i++) {
        const struct layer *layer = &pass->layout->layers[i];
        pass_norm_input(pass, layer->sublayers[MIXER].norm);
        if (!head_run_layer(p, layer, design->backbone.conv_kernel ? convolved_blocks : NULL) ||
            (design->scorer->after_layer && !design->scorer->after_layer(p, i)))
            return false;
    }
    pass_rms_norm(pass, round->hidden, rows_range(pass->hidden, design->shift, guesses),
                  pass->layout->final_norm);
    return head_logits(p, &(struct operand){round->hidden, pass->normed.workspace, 0}, round->logits) &&
           (!design->scorer->after_block || design->scorer->after_block(p));
}

static bool score(struct head_pass *p, const struct query *queries, uint32_t count)
{
    return p->design->scorer->score(p, queries, count);
}

static void measure(struct head_pass *p)
{
    take_taps(p);
    take_scratch(p);
    convolutions_measure(p);
    if (p->design->scorer->measure)
        p->design->scorer->measure(p);
}

static const struct head_method block_course = {0, measure, read_context, run_block, score};

/* DFlash's guesses do not depend on each other. */
static bool score_alone(struct head_pass *p, const struct query *queries, uint32_t count)
{
    for (const struct query *query = queries; query < queries + count; query++)
        head_tell(p, query, rows_range(p->round->logits, query->depth, 1), NULL, NAN);
    return true;
}

void block_bind(struct binding *b)
{
    static const struct scorer plain = {.score = score_alone};
    static const char noise_in[] = "log_snr_embed.fc1|log_snr_fc1";
    struct head_design *design = b->design;
    struct block_weights *w = &design->backbone;
    uint32_t width = b->config->hidden_size;
    design->mode = "dflash";
    design->method = &block_course;
    design->scorer = &plain;
    design->fusion = binding_matrix(b, "fc", width, design->aux_layers.count * width);
    w->context_norm = binding_norm(b, "hidden_norm|enc.output_norm", width);
    binding_embedding(b);
    if (binding_flag(b, "log_snr_conditioning", false)) {
        w->noise_in = binding_matrix(b, noise_in, width, NOISE_FEATURES);
        w->noise_out = binding_matrix(b, "log_snr_embed.fc2|log_snr_fc2", width, width);
    }
    binding_layers(b, "norm|output_norm");
    convolutions_bind(b);
    binding_output(b);

    void (*const scorers[])(struct binding *) = {markov_bind, selector_bind, bridge_bind};
    for (size_t i = 0; i < COUNT_OF(scorers) && design->scorer == &plain && !binding_failed(b); i++)
        scorers[i](b);
    if (design->shortlist && design->token_list)
        settings_unsupported(binding_settings(b, NULL),
                             "a draft_vocab_size with a selector or a code bridge");
}
