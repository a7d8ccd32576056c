#include "spec/heads/pass.h"

#include "spec/expand.h"

bool head_enter(struct head_pass *p, const int32_t *parents, uint32_t count)
{
    struct row rows[HEAD_ROWS];
    for (uint32_t i = 0; i < count; i++)
        rows[i] = (struct row){p->context, .parent = parents ? parents[i] : (int32_t)i - 1};
    if (!runs_add(&p->runs, rows, count, p->pass.error))
        return false;
    p->pass.count = count;
    p->pass.runs = p->runs.items;
    p->pass.run_count = (uint32_t)p->runs.count;
    forward_prepare(&p->pass);
    return true;
}

bool head_run_layer(struct head_pass *p, const struct layer *layer, const struct block *wrappers)
{
    struct pass *pass = &p->pass;
    for (enum sublayer_kind sublayer = 0; sublayer < SUBLAYERS; sublayer++) {
        if (sublayer != MIXER)
            pass_norm_input(pass, layer->sublayers[sublayer].norm);
        if (!forward_block(pass, layer, &layer->sublayers[sublayer],
                           wrappers ? &wrappers[sublayer] : layer->sublayers[sublayer].block))
            return false;
    }
    if (layer->scale.length)
        pass->device->scale_by(pass->device, pass->hidden, model_vector(pass->model, layer->scale));
    return true;
}

void head_copy(struct head_pass *p, struct rows to, struct rows from)
{
    for (uint32_t i = 0; i < to.count; i++)
        p->pass.device->copy(p->pass.device, rows_range(to, i, 1).data, rows_range(from, i, 1).data,
                             sizeof(float) * to.width);
}

void head_by_depth(struct head_pass *p, struct rows to, struct rows from, const struct query *queries)
{
    for (uint32_t i = 0; i < to.count; i++)
        head_copy(p, rows_range(to, i, 1), rows_range(from, queries[i].depth, 1));
}

void head_recall_states(struct head_pass *p, struct rows to, const struct query *queries)
{
    for (uint32_t i = 0; i < to.count; i++)
        head_copy(p, rows_range(to, i, 1),
                  rows_range(p->round->states, (uint32_t)(queries[i].parent + 1), 1));
}

/* The same pass, with the weights of the head or of the target. */
static struct pass pass_on(const struct head_pass *p, bool own)
{
    struct pass pass = p->pass;
    if (!own) {
        pass.model = p->request->model;
        pass.layout = pass.model->layout;
    }
    return pass;
}

static bool look_up_embedding(struct pass *pass, const sl_token *tokens, struct rows output)
{
    for (uint32_t first = 0; first < output.count; first += pass->count) {
        struct row rows[EMBEDDING_BATCH];
        pass->count = MIN(output.count - first, EMBEDDING_BATCH);
        for (uint32_t i = 0; i < pass->count; i++)
            rows[i] = (struct row){.token = tokens[first + i]};
        if (!embedding_lookup(pass, pass->layout->embedding, rows, rows_range(output, first, pass->count)))
            return false;
    }
    return true;
}

bool head_embed(struct head_pass *p, const sl_token *tokens, struct rows output)
{
    struct pass pass = pass_on(p, p->design->layout->embedding);
    if (!look_up_embedding(&pass, tokens, output))
        return false;
    pass.device->scale(pass.device, output, p->pass.config->embedding_scale);
    return true;
}

/* As if it were a tied embedding, whose rows come from memory where they are there, and else from the disk.
 */
static bool look_up_table(struct pass pass, const struct table *table, const sl_token *tokens,
                          struct rows output)
{
    struct model_layout tied = {
        .embedding = table->tensor, .output = table->matrix, .output_is_embedding = true};
    tied.catalog = pass.layout->catalog;
    pass.layout = &tied;
    return look_up_embedding(&pass, tokens, output);
}

bool head_look_up(struct head_pass *p, const struct table *table, const sl_token *tokens, struct rows output)
{
    return look_up_table(p->pass, table, tokens, output);
}

bool head_look_up_queries(struct head_pass *p, const struct table *table, const struct query *queries,
                          struct rows output)
{
    sl_token tokens[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < output.count; i++)
        tokens[i] = queries[i].token;
    return head_look_up(p, table, tokens, output);
}

static void finish_logits(struct head_pass *p, struct rows logits)
{
    const struct model_config *cfg = p->pass.config;
    if (cfg->logit_scale != 1)
        p->pass.device->scale(p->pass.device, logits, cfg->logit_scale);
    if (cfg->logit_softcap)
        p->pass.device->softcap(p->pass.device, logits, cfg->logit_softcap);
}

bool head_logits(struct head_pass *p, struct operand *hidden, struct rows logits)
{
    struct pass pass = pass_on(p, p->design->layout->output.rows);
    if (!project(&pass, hidden, &(struct projection){head_output(p->design), logits}, 1))
        return false;
    finish_logits(p, logits);
    return true;
}

struct listing head_take_listing(struct head_pass *p, uint32_t width)
{
    struct listing listing;
    listing.rows = pass_rows(&p->pass, p->design->shortlist, width);
    listing.scores = pass_rows(&p->pass, 1, p->design->shortlist);
    return listing;
}

bool head_score_listed(struct head_pass *p, struct listing listing, const struct table *table,
                       const sl_token *tokens, struct rows row)
{
    const struct head_design *design = p->design;
    struct table output = {design->output, *head_output(design)};
    if (!look_up_table(pass_on(p, table || design->layout->output.rows), table ? table : &output, tokens,
                       listing.rows))
        return false;
    struct matmul matmul = {{DTYPE_F32, listing.rows.data, listing.rows.count, .columns = listing.rows.width},
                            &(struct operand){.rows = row},
                            .output = listing.scores};
    p->pass.device->matmul(p->pass.device, &matmul, 1);
    if (!table)
        finish_logits(p, listing.scores);
    return true;
}

void head_find_best(struct head_pass *p, struct rows row, sl_token *best, uint32_t count)
{
    float *values = p->round->row;
    pass_read(&p->pass, values, row);
    uint32_t worst = 0;
    for (uint32_t i = 0; i < row.width; i++) {
        if (i >= count && !(values[i] > values[best[worst]]))
            continue;
        best[i < count ? i : worst] = (sl_token)i;
        for (uint32_t place = 0; i + 1 >= count && place < count; place++)
            worst = values[best[place]] < values[best[worst]] ? place : worst;
    }
}

void head_tell(struct head_pass *p, const struct query *query, struct rows logits, const sl_token *tokens,
               float confidence)
{
    struct round *round = p->round;
    uint32_t vocab_size = p->design->target->vocab_size;
    if (!tokens && logits.width < vocab_size)
        tokens = round->token_list;
    pass_read(&p->pass, round->row, logits);
    for (uint32_t i = 0; tokens && i < logits.width; i++)
        round->spread[tokens[i]] = round->row[i];
    draft_expand((struct draft_logits){tokens ? round->spread : round->row, vocab_size, confidence},
                 p->request, p->draft, query->id);
    for (uint32_t i = 0; tokens && i < logits.width; i++)
        round->spread[tokens[i]] = NO_LOGIT;
}
