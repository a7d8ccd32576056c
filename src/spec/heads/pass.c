#include "spec/heads/pass.h"

bool head_add_rows(struct head_pass *p, const int32_t *parents, uint32_t count)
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
        if (sublayer != MIXER && !forward_read(pass, &layer->sublayers[sublayer]))
            return false;
        const struct block *block = layer->sublayers[sublayer].block;
        if (wrappers && wrappers[sublayer].run)
            block = &wrappers[sublayer];
        if (!forward_block(pass, layer, &layer->sublayers[sublayer], block))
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

void head_gather_by_depth(struct head_pass *p, struct rows to, struct rows from,
                          const struct head_node *nodes)
{
    for (uint32_t i = 0; i < to.count; i++)
        head_copy(p, rows_range(to, i, 1), rows_range(from, nodes[i].depth, 1));
}

void head_gather_states(struct head_pass *p, struct rows to, const struct head_node *nodes)
{
    for (uint32_t i = 0; i < to.count; i++)
        head_copy(p, rows_range(to, i, 1), rows_range(p->round->states, (uint32_t)(nodes[i].parent + 1), 1));
}

/* Returns a copy of the pass that uses the head's `own` weights, or else the target's. */
static struct pass pass_on(const struct head_pass *p, bool own)
{
    struct pass pass = p->pass;
    if (!own) {
        pass.model = p->request->model;
        pass.layout = pass.model->layout;
    }
    return pass;
}

static bool lookup_rows(struct pass *pass, const sl_token *tokens, struct rows output)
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
    struct pass pass = pass_on(p, p->head->layout->embedding);
    if (!lookup_rows(&pass, tokens, output))
        return false;
    pass.device->scale(pass.device, output, p->pass.config->embedding_scale);
    return true;
}

/* Treats the table as a tied embedding, whose rows come from memory if they are resident and otherwise from
 * disk. */
static bool lookup_in_table(struct pass pass, const struct head_table *table, const sl_token *tokens,
                            struct rows output)
{
    struct model_layout tied = {
        .embedding = table->tensor, .output = table->matrix, .output_is_embedding = true};
    tied.catalog = pass.layout->catalog;
    pass.layout = &tied;
    return lookup_rows(&pass, tokens, output);
}

bool head_lookup_nodes(struct head_pass *p, const struct head_table *table, const struct head_node *nodes,
                       struct rows output)
{
    sl_token tokens[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < output.count; i++)
        tokens[i] = nodes[i].token;
    return lookup_in_table(p->pass, table, tokens, output);
}

static void finish_logits(struct head_pass *p, struct rows logits)
{
    const struct model_config *cfg = p->pass.config;
    if (cfg->logit_scale != 1)
        p->pass.device->scale(p->pass.device, logits, cfg->logit_scale);
    if (cfg->logit_softcap)
        p->pass.device->softcap(p->pass.device, logits, cfg->logit_softcap);
}

bool head_logits(struct head_pass *p, struct matmul_input *hidden, struct rows logits)
{
    struct pass pass = pass_on(p, p->head->layout->output.rows);
    if (!project(&pass, hidden, &(struct projection){head_output(p->head), logits}, 1))
        return false;
    finish_logits(p, logits);
    return true;
}

bool head_score_shortlist(struct head_pass *p, const struct head_table *table, const sl_token *tokens,
                          struct rows row)
{
    const struct head_design *head = p->head;
    struct rows rows = p->round->shortlist_rows, scores = p->round->shortlist_scores;
    struct head_table output = {head->output, *head_output(head)};
    if (!lookup_in_table(pass_on(p, table || head->layout->output.rows), table ? table : &output, tokens,
                         rows))
        return false;
    struct matmul matmul = {{DTYPE_F32, rows.data, rows.count, .columns = rows.width},
                            &(struct matmul_input){.rows = row},
                            .output = scores};
    device_finish(p->pass.device); /* a matmul may read its weights early */
    p->pass.device->matmul(p->pass.device, &matmul, 1);
    if (!table)
        finish_logits(p, scores);
    return true;
}

void head_top_k(struct head_pass *p, struct rows row, sl_token *best, uint32_t count)
{
    float *values = p->round->row;
    pass_read(&p->pass, values, row);
    uint32_t worst = 0;
    for (uint32_t i = 0; i < row.width; i++) {
        if (i >= count && !(values[i] > values[best[worst]]))
            continue;
        best[i < count ? i : worst] = (sl_token)i;
        for (uint32_t place = 0; i + 1 >= count && place < count; place++)
            if (values[best[place]] < values[best[worst]])
                worst = place;
    }
}

void head_offer(struct head_pass *p, const struct head_node *node, struct rows logits, const sl_token *tokens,
                float confidence)
{
    struct head_round *round = p->round;
    uint32_t vocab_size = p->head->target->vocab_size;
    if (!tokens && logits.width < vocab_size)
        tokens = round->token_list;
    pass_read(&p->pass, round->row, logits);
    for (uint32_t i = 0; tokens && i < logits.width; i++)
        round->full_logits[tokens[i]] = round->row[i];
    draft_expand((struct draft_logits){tokens ? round->full_logits : round->row, vocab_size, confidence},
                 p->request, p->draft, node->id);
    for (uint32_t i = 0; tokens && i < logits.width; i++)
        round->full_logits[tokens[i]] = NO_LOGIT;
}
