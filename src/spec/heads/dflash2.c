/* DFlash 2 adds two things to the block drafter.
 *
 * It convolves each sublayer's input and output along the rows. A row's kernel is a fixed one for each
 * column, plus one for each group of columns that is computed from the row's input.
 *
 * Its selector keeps each row's best few tokens, and adds to their logits how well each follows the draft
 * token before. */
#include "spec/heads/pass.h"

#include <math.h>

/* One convolution comes before the sublayer's block, and one after. */
enum { SIDES = 2 };

struct conv_scratch {
    struct rows kernels, sum, term;
};

static struct conv_scratch take_conv_scratch(struct head_pass *p)
{
    const struct block_weights *w = &p->head->backbone;
    struct pass *pass = &p->pass;
    struct conv_scratch scratch;
    scratch.kernels = pass_rows(pass, pass->count, SIDES * w->conv_kernel * w->groups);
    scratch.sum = pass_rows(pass, pass->count, pass->config->hidden_size);
    scratch.term = pass_rows(pass, pass->count, pass->config->hidden_size);
    return scratch;
}

void convolutions_measure(struct head_pass *p)
{
    if (p->head->backbone.conv_kernel)
        take_conv_scratch(p);
}

static void convolve(struct head_pass *p, const struct conv_scratch *scratch, struct vector base,
                     uint32_t side, struct rows rows)
{
    const struct block_weights *w = &p->head->backbone;
    struct device *device = p->pass.device;
    for (uint32_t tap = 0; tap < MIN(w->conv_kernel, rows.count); tap++) {
        uint32_t kernel = side * w->conv_kernel + tap, count = rows.count - tap;
        struct rows term = rows_range(tap ? scratch->term : scratch->sum, 0, count);
        device->modulate(
            device, term, rows,
            rows_columns(rows_range(scratch->kernels, tap, count), kernel * w->groups, w->groups),
            buffer_at(model_vector(p->pass.model, base), sizeof(float) * kernel * rows.width));
        if (tap)
            device->add(device, rows_range(scratch->sum, tap, count), term, 1);
    }
    head_copy(p, rows, scratch->sum);
}

static bool run_convolved(struct pass *pass, const struct layer *layer, enum sublayer_kind sublayer)
{
    struct head_pass *p = (struct head_pass *)pass;
    const struct head_convolution *w =
        &p->head->backbone.convolutions[layer - pass->layout->layers][sublayer];
    struct conv_scratch scratch = take_conv_scratch(p);
    if (!project_one(pass, &pass->normed, &w->projection, scratch.kernels))
        return false;
    convolve(p, &scratch, w->base, 0, pass->normed.rows);
    pass->normed.quantized = 0;
    if (!layer->sublayers[sublayer].block->run(pass, layer))
        return false;
    convolve(p, &scratch, w->base, 1, pass->update);
    return true;
}

static bool run_mixer(struct pass *pass, const struct layer *layer)
{
    return run_convolved(pass, layer, MIXER);
}

static bool run_feed_forward(struct pass *pass, const struct layer *layer)
{
    return run_convolved(pass, layer, FEED_FORWARD);
}

const struct block convolved_blocks[SUBLAYERS] = {{.run = run_mixer}, {.run = run_feed_forward}};

void convolutions_bind(struct head_binder *b)
{
    static const char *const modules[SUBLAYERS][2] = {{"attention", "attn"}, {"mlp", "ffn"}};
    struct block_weights *w = &b->head->backbone;
    uint32_t width = b->config->hidden_size;
    w->conv_kernel = head_read_count(b, "conv_kernel_size", 0, CONV_KERNEL_LIMIT);
    if (!w->conv_kernel)
        return;
    uint32_t group = head_read_count(b, "conv_group_size", REQUIRED, width);
    if (width % group)
        settings_damaged(&b->settings, "a conv_group_size of %u does not divide the width, %u", group, width);
    w->groups = width / group;
    for (uint32_t i = 0; i < b->config->layer_count; i++)
        for (size_t sublayer = 0; sublayer < SUBLAYERS; sublayer++) {
            const char *module = modules[sublayer][0], *gguf = modules[sublayer][1];
            struct head_convolution *conv = &w->convolutions[i][sublayer];
            struct phrase name =
                phrase("layers.%u.%s_conv.base_kernel|blk.%u.%s_conv_base", i, module, i, gguf);
            conv->base = head_bind_vector(b, name.text, SIDES, w->conv_kernel, width);
            name = phrase("layers.%u.%s_conv.kernel_projection|blk.%u.%s_conv_proj", i, module, i, gguf);
            conv->projection = head_bind_matrix(b, name.text, SIDES * w->conv_kernel * w->groups, width);
        }
}

/* A row's extras are a projection of its hidden state, and then the logits of its shortlist. */
static bool list_candidates(struct head_pass *p)
{
    const struct matrix *projection = &p->head->selector.projection;
    struct head_round *round = p->round;
    uint32_t count = p->head->shortlist;
    for (uint32_t row = 0; row < round->logits.count; row++) {
        sl_token *tokens = round->shortlists + row * count;
        float logits[SHORTLIST_LIMIT];
        head_top_k(p, rows_range(round->logits, row, 1), tokens, count);
        for (uint32_t i = 0; i < count; i++)
            logits[i] = round->row[tokens[i]];
        p->pass.device->write(p->pass.device,
                              rows_columns(rows_range(round->extras, row, 1), projection->rows, count).data,
                              logits, count * sizeof *logits);
    }
    return project_one(&p->pass, &(struct matmul_input){round->hidden, p->pass.normed.workspace, 0},
                       projection, rows_columns(round->extras, 0, projection->rows));
}

static void measure(struct head_pass *p)
{
    block_measure(p);
    pass_rows(&p->pass, PROPOSAL_WIDTH, p->head->shortlist_width);
}

static bool score(struct head_pass *p, const struct head_node *nodes, uint32_t count)
{
    const struct selector_weights *w = &p->head->selector;
    struct device *device = p->pass.device;
    uint32_t rank = w->projection.rows, listed = p->head->shortlist;
    struct rows predecessors = pass_rows(&p->pass, count, rank), scores = p->round->shortlist_scores;
    if (!head_lookup_nodes(p, &w->predecessors, nodes, predecessors))
        return false;
    for (uint32_t i = 0; i < count; i++) {
        struct rows row = rows_range(predecessors, i, 1),
                    extras = rows_range(p->round->extras, nodes[i].depth, 1);
        const sl_token *tokens = p->round->shortlists + nodes[i].depth * listed;
        device->modulate(device, row, row, rows_columns(extras, 0, rank), NULL);
        if (!head_score_shortlist(p, &w->successors, tokens, row))
            return false;
        device->add(device, scores, rows_columns(extras, rank, listed), 1);
        head_offer(p, &nodes[i], scores, tokens, NAN);
    }
    return true;
}

void selector_bind(struct head_binder *b)
{
    static const struct head_method method = {.measure = measure,
                                              .read = block_read,
                                              .open = block_open,
                                              .after_block = list_candidates,
                                              .score = score};
    struct head_design *head = b->head;
    struct selector_weights *w = &head->selector;
    uint32_t rank = head_read_count(b, "selector_rank", 0, RANK_LIMIT);
    if (!rank)
        return;
    head->method = &method;
    head->shortlist = head_read_count(b, "selector_top_k", REQUIRED, MIN(SHORTLIST_LIMIT, head->vocab_size));
    head->shortlist_width = rank;
    head->extra_width = rank + head->shortlist;
    w->projection = head_bind_matrix(b, "candidate_selector.hidden_projection|selector_hidden", rank,
                                     b->config->hidden_size);
    w->predecessors =
        head_bind_table(b, "candidate_selector.predecessor_codebook|selector_predecessor", rank);
    w->successors = head_bind_table(b, "candidate_selector.successor_codebook|selector_successor", rank);
}
